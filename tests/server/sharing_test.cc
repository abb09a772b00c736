// How calls share the device: order, queues, deadlines, silence, benchmarks and faults.

#include <atomic>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

#include "quire/interrupt.h"
#include "tests/server/fixture.h"

namespace quire {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

class SharingTest : public ServiceFixture {
 protected:
  // Starts a call that holds the device until the gate opens.
  std::future<Code> Occupy() {
    const int before = gate.arrivals();
    gate.Close();
    std::future<Code> call = Async([this] { return Attend(); });
    EXPECT_TRUE(Eventually([&] { return gate.arrivals() > before; }));
    return call;
  }

  std::future<Code> Enqueue(const Call& call = {}) {
    const int before = stats().queued_calls();
    std::future<Code> result = Async([this, call] { return Attend(call); });
    EXPECT_TRUE(Eventually([&] { return stats().queued_calls() > before; }));
    return result;
  }

  void UseEndlessBenchmark() {
    options.benchmark = [this](const v1::BenchmarkRequest&, const BenchmarkContext& context) {
      benchmark_bytes = context.max_bytes;
      while (!context.should_stop()) std::this_thread::sleep_for(1ms);
      return absl::OkStatus();
    };
  }

  absl::Status Benchmark(const Call& call = {}) {
    ScriptedTransport transport({""});
    return service->Benchmark(call, transport);
  }

  std::atomic<size_t> benchmark_bytes = 0;
};

TEST_F(SharingTest, CallsThatExpireInTheQueueNeverRun) {
  Start();
  std::future<Code> busy = Occupy();
  std::vector<std::future<Code>> calls(20);
  for (auto& call : calls)
    call = Async([this] { return Attend({.deadline = Clock::now() + 50ms}); });
  for (auto& call : calls) EXPECT_EQ(call.get(), Code::kDeadlineExceeded);
  EXPECT_EQ(stats().queued_calls(), 0);
  gate.Open();
  EXPECT_EQ(busy.get(), Code::kOk);
  EXPECT_EQ(gate.arrivals(), 1);
}

TEST_F(SharingTest, ASessionRequestThatTimesOutChangesNothing) {
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Admit(1, {}));
  std::future<Code> busy = Occupy();
  v1::SessionRequest request;
  request.set_timeout_ms(20);
  v1::BeginStep::Entry& entry = *request.mutable_begin_step()->add_entries();
  entry.set_sequence(1);
  entry.add_tokens(7);
  EXPECT_TRUE(Fails(session->Wait(session->Send(request)), Code::kDeadlineExceeded));
  EXPECT_EQ(stats().pages_in_use(), 0);
  gate.Open();
  EXPECT_EQ(busy.get(), Code::kOk);
  EXPECT_OK(client.Step({{1, {7}}}));
}

TEST_F(SharingTest, AFullQueueRefusesAndACancelledCallLeavesIt) {
  options.limits.max_queued_calls = 2;
  Start();
  std::future<Code> busy = Occupy();
  std::atomic<bool> cancelled = false;
  std::future<Code> first = Enqueue({.cancelled = [&] { return cancelled.load(); }});
  std::future<Code> second = Enqueue();
  EXPECT_TRUE(Fails(Attend(), Code::kResourceExhausted, "max_queued_calls"));
  cancelled = true;
  EXPECT_EQ(first.get(), Code::kCancelled);
  gate.Open();
  EXPECT_EQ(busy.get(), Code::kOk);
  EXPECT_EQ(second.get(), Code::kOk);
  EXPECT_EQ(gate.arrivals(), 2);
}

TEST_F(SharingTest, ADeepPipelineTakesOneTurnAtATime) {
  std::atomic<int> kernels = 0;
  std::atomic<bool> other_done = false;
  // The greedy session's second kernel waits for the other call, which must therefore come first.
  backend = MakeTestBackend(TestDevice::kHost, [&] {
              const int number = ++kernels;
              if (number == 1) Eventually([&] { return stats().queued_calls() == 1; });
              const bool fair = number != 3 || Eventually([&] { return other_done.load(); });
              return fair ? absl::OkStatus() : absl::InternalError("the other call is starved");
            }).value();
  service = Service::Create(*backend, options).value();
  const auto greedy = Open();
  CheckedClient client(*greedy, options.model);
  ASSERT_OK(client.Admit(1, {}));
  const CheckedClient::Batch batch = {{1, {7}}};
  client.Begin(1, batch);
  for (int i = 0; i < 50; ++i) greedy->Attend(1, 0, client.Inputs(batch, 0).Inline());
  ASSERT_TRUE(Eventually([&] { return kernels == 1; }));
  EXPECT_OK(Attend());
  other_done = true;
  EXPECT_OK(greedy->WaitAll());
}

TEST_F(SharingTest, CallsWaitForStagingWithinItsLimit) {
  options.limits.max_staging_bytes = 64 << 10;  // One call's worth.
  Start();
  std::future<Code> busy = Occupy();
  EXPECT_TRUE(Fails(Attend({.deadline = Clock::now() + 20ms}), Code::kDeadlineExceeded));
  std::future<Code> patient = Async([this] { return Attend(); });
  EXPECT_EQ(patient.wait_for(20ms), std::future_status::timeout);
  EXPECT_EQ(stats().queued_calls(), 0);
  gate.Open();
  EXPECT_EQ(busy.get(), Code::kOk);
  EXPECT_EQ(patient.get(), Code::kOk);
}

TEST_F(SharingTest, ASilentClientLosesItsStepButNotItsSequence) {
  options.limits.step_timeout = 500ms;
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Admit(1, {}));
  ASSERT_OK(session->Wait(client.Begin(1, {{1, Count(9)}})));
  EXPECT_TRUE(Eventually([&] { return stats().pages_in_use() == 0; }));
  EXPECT_TRUE(Fails(session->Wait(session->Commit(1)), Code::kNotFound, "500 ms"));
  EXPECT_OK(session->Wait(client.Begin(1, {{1, Count(9)}})));
}

TEST_F(SharingTest, CommitDoesNotWaitForAnotherSessionsKernel) {
  Start();
  const auto decoding = Open();
  CheckedClient client(*decoding, options.model);
  ASSERT_OK(client.Admit(1, {}));
  const CheckedClient::Batch batch = {{1, {7}}};
  client.Begin(1, batch);
  for (const int32_t layer : {0, 1})
    decoding->Attend(1, layer, client.Inputs(batch, layer).Inline());
  ASSERT_OK(decoding->WaitAll());

  const auto prefilling = Open();
  gate.Close();
  std::future<Code> prefill = Async(
      [&] { return CheckedClient(*prefilling, options.model).Prefill(1, Count(9)).status(); });
  ASSERT_TRUE(Eventually([&] { return gate.arrivals() == 3; }));
  EXPECT_OK(decoding->Wait(decoding->Commit(1)));
  EXPECT_EQ(gate.arrivals(), 3) << "the kernel gave up waiting first";
  gate.Open();
  EXPECT_EQ(prefill.get(), Code::kOk);
}

TEST_F(SharingTest, WaitingForTheDeviceExpiresNoneOfASessionsSteps) {
  options.limits.step_timeout = 300ms;
  for (const TestDevice device : {TestDevice::kHost, TestDevice::kSimulatedGpu}) {
    Start(device);
    const auto session = Open();
    CheckedClient client(*session, options.model);
    for (const uint64_t name : {1, 2}) ASSERT_OK(client.Admit(name, {}));
    const LayerData data = client.Inputs({{1, {7}}}, 0);
    gate.Close();
    for (const uint64_t name : {1, 2}) client.Begin(name, {{name, {7}}});
    session->Attend(1, 0, data.Inline());
    std::this_thread::sleep_for(2 * options.limits.step_timeout);
    gate.Open();
    session->Abort(2);
    EXPECT_OK(session->WaitAll());
  }
}

TEST_F(SharingTest, AKernelOnTheHostIsAbandonedOnceItsCallerHasGone) {
  std::atomic<int> kernels = 0;
  backend = MakeTestBackend(TestDevice::kHost, [&] {
              const bool interrupted = ++kernels <= 2 && Eventually(InterruptScope::IsWanted);
              return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
            }).value();
  service = Service::Create(*backend, options).value();
  EXPECT_TRUE(Fails(Attend({.cancelled = [&] { return kernels == 1; }}), Code::kCancelled));

  auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Admit(1, {}));
  client.Begin(1, {{1, {7}}});
  const Ticket attended = session->Attend(1, 0, client.Inputs({{1, {7}}}, 0).Inline());
  ASSERT_TRUE(Eventually([&] { return kernels == 2; }));
  session->Cancel();
  EXPECT_TRUE(Fails(session->Wait(attended), Code::kCancelled));
  EXPECT_EQ(stats().pages_in_use(), 0);
  EXPECT_OK(Attend());
}

TEST_F(SharingTest, AClientThatDoesNotReadIsEnded) {
  options.limits.step_timeout = 50ms;
  Start();
  const auto session = OpenLocalSession(*service, {}, /*window=*/1).value();
  session->Admit(1, {});
  session->Admit(2, {});
  EXPECT_TRUE(Eventually([&] { return !session->stream_status().ok(); }));
  EXPECT_EQ(stats().sequences(), 0);
}

TEST_F(SharingTest, ABenchmarkHasTheDeviceAloneUntilCancelled) {
  UseEndlessBenchmark();
  options.limits.max_benchmark_bytes = 12345;
  Start();
  {
    const auto session = Open();
    EXPECT_TRUE(Fails(Benchmark(), Code::kFailedPrecondition, "1 sessions are open"));
  }
  std::atomic<bool> cancelled = false;
  std::future<Code> run =
      Async([&] { return Benchmark({.cancelled = [&] { return cancelled.load(); }}); });
  ASSERT_TRUE(Eventually([&] { return benchmark_bytes == 12345; }));
  EXPECT_TRUE(Fails(OpenLocalSession(*service), Code::kUnavailable, "benchmark"));
  EXPECT_TRUE(Fails(Attend(), Code::kUnavailable, "benchmark"));
  EXPECT_TRUE(Fails(Benchmark(), Code::kUnavailable, "benchmark"));
  cancelled = true;
  EXPECT_EQ(run.get(), Code::kCancelled);
  EXPECT_OK(Attend());
}

TEST_F(SharingTest, ABenchmarkIsBoundedInTime) {
  UseEndlessBenchmark();
  options.limits.benchmark_timeout = 20ms;
  Start();
  EXPECT_TRUE(Fails(Benchmark(), Code::kDeadlineExceeded, "20 ms"));
  EXPECT_GT(benchmark_bytes, 0);
}

TEST_F(SharingTest, DrainingStopsABenchmark) {
  UseEndlessBenchmark();
  Start();
  std::future<Code> run = Async([&] { return Benchmark(); });
  ASSERT_TRUE(Eventually([&] { return benchmark_bytes > 0; }));
  service->Drain();
  EXPECT_EQ(run.get(), Code::kUnavailable);
}

TEST_F(SharingTest, DrainingLetsSequencesFinishAndAdmitsNone) {
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, Count(5)));
  service->Drain();
  EXPECT_TRUE(Fails(OpenLocalSession(*service), Code::kUnavailable, "stopping"));
  EXPECT_TRUE(Fails(Attend(), Code::kUnavailable, "stopping"));
  EXPECT_TRUE(Fails(client.Admit(2, {}), Code::kUnavailable, "stopping"));
  EXPECT_OK(client.Step({{1, {5}}}));
}

TEST_F(SharingTest, ADeviceFaultFailsEveryCall) {
  Start();
  std::future<Code> faulty = Occupy();
  std::future<Code> queued = Enqueue();
  gate.Open(Code::kDataLoss);
  EXPECT_EQ(faulty.get(), Code::kDataLoss);
  EXPECT_EQ(queued.get(), Code::kUnavailable);
  EXPECT_EQ(gate.arrivals(), 1);
  EXPECT_TRUE(Fails(service->fault(), Code::kDataLoss));
  EXPECT_TRUE(Fails(OpenLocalSession(*service), Code::kUnavailable));
}

TEST_F(SharingTest, AFaultThatSurfacesAfterTheLaunchIsSeen) {
  Start(TestDevice::kSimulatedGpu);
  const auto session = Open();
  gate.Open(Code::kDataLoss);
  EXPECT_TRUE(Fails(CheckedClient(*session, options.model).Prefill(1, Count(5)), Code::kDataLoss,
                    "the kernel failed"));
  EXPECT_TRUE(Fails(service->fault(), Code::kDataLoss));
}

TEST_F(SharingTest, RunningOutOfMemoryFailsOneCall) {
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, Count(5)));
  gate.Open(Code::kResourceExhausted);
  EXPECT_TRUE(Fails(Attend(), Code::kResourceExhausted));
  EXPECT_TRUE(Fails(client.Step({{1, {5}}}), Code::kResourceExhausted));
  gate.Open();
  EXPECT_OK(service->fault());
  EXPECT_OK(Attend());
  EXPECT_OK(client.Step({{1, {5}}}));
}

}  // namespace
}  // namespace quire
