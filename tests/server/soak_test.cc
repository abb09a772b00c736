// Without gRPC, so that the thread sanitizer can run it. tests/client has the same over gRPC.

#include "server/log.h"
#include "tests/server/fixture.h"
#include "tests/server/unruly_clients.h"

namespace quire {
namespace {

TEST(SoakTest, UnrulyClientsLeaveNothingBehind) {
  ConfigureLog(LogLevel::kError, LogFormat::kText);
  for (const TestDevice device : {TestDevice::kHost, TestDevice::kSimulatedGpu}) {
    const auto backend = MakeTestBackend(device, SlowKernel).value();
    const auto service = Service::Create(*backend, CrowdedOptions()).value();
    const Connector connector = {
        .open_session = [&] { return OpenLocalSession(*service); },
        .attend =
            [&](const v1::AttendRequest& request, std::chrono::milliseconds deadline) {
              v1::AttendResponse response;
              return AttendOnce(*service, {.deadline = Clock::now() + deadline}, request, response);
            }};
    RunUnrulyClients(*service, connector);
    // The simulated GPU ends a copy only when somebody waits for it, which nobody does here.
    EXPECT_TRUE(service->GetStats().saved_pages() > 0 || device != TestDevice::kHost);
  }
}

}  // namespace
}  // namespace quire
