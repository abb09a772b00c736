#include "tests/server/fixture.h"

#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/match.h"

namespace quire {

testing::AssertionResult Fails(const absl::Status& result, Code code, const std::string& text) {
  if (result.code() == code && absl::StrContains(result.message(), text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << result << ", and not " << code << " with \"" << text << '"';
}

bool Eventually(const std::function<bool()>& condition) {
  const Clock::time_point end = Clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (Clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

ServiceOptions SmallOptions(const std::string& model, ModelOptions shape, int32_t pages) {
  ServiceOptions options = {.model = LoadModel(model, shape).value()};
  options.cache =
      CacheFor(options.model, pages,
               {.max_sequences = 64, .max_sequence_length = 512, .max_step_tokens = 256});
  return options;
}

v1::AttendRequest SmallAttendRequest(int32_t keys) {
  v1::AttendRequest request;
  request.mutable_shape()->set_query_heads(1);
  request.mutable_shape()->set_kv_heads(1);
  request.mutable_shape()->set_key_dim(8);
  request.add_query_lengths(1);
  request.add_kv_lengths(keys);
  request.mutable_query()->mutable_values()->Resize(8, 0);
  request.mutable_key()->mutable_values()->Resize(8 * keys, 0);
  request.mutable_value()->mutable_values()->Resize(8 * keys, 2);
  return request;
}

absl::Status AttendOnce(Service& service, const Call& call, const v1::AttendRequest& request,
                        v1::AttendResponse& response) {
  ScriptedTransport transport({request.SerializeAsString()});
  absl::Status status = service.Attend(call, transport);
  if (status.ok() && !response.ParseFromString(transport.responses.at(0))) {
    return absl::InternalError("the response does not decode");
  }
  return status;
}

std::future<Code> Async(std::function<absl::Status()> call) {
  return std::async(std::launch::async, [call = std::move(call)] { return call().code(); });
}

void Gate::Close() {
  const std::lock_guard lock(mutex_);
  open_ = false;
}

void Gate::Open(Code code) {
  const std::lock_guard lock(mutex_);
  open_ = true;
  code_ = code;
  opened_.notify_all();
}

absl::Status Gate::Pass() {
  std::unique_lock lock(mutex_);
  ++arrivals_;
  opened_.wait_for(lock, std::chrono::seconds(60), [this] { return open_; });
  return {code_, "the kernel failed"};
}

int Gate::arrivals() const {
  const std::lock_guard lock(mutex_);
  return arrivals_;
}

bool ServiceFixture::Start(TestDevice device) {
  auto created = MakeTestBackend(device, [this] { return gate.Pass(); });
  if (absl::IsUnavailable(created.status())) return false;
  service.reset();
  backend = std::move(created).value();
  service = Service::Create(*backend, options).value();
  return true;
}

std::unique_ptr<ClientSession> ServiceFixture::Open(const std::string& tenant) {
  return OpenLocalSession(*service, tenant).value();
}

absl::Status ServiceFixture::Attend(const Call& call) {
  v1::AttendResponse response;
  return AttendOnce(*service, call, SmallAttendRequest(), response);
}

}  // namespace quire
