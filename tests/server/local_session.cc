#include "tests/server/local_session.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "proto/convert.h"
#include "tests/server/scripted_transport.h"
#include "util/status_macros.h"

namespace quire {
namespace {

class LocalSession final : public ClientSession, Transport {
 public:
  LocalSession(Service& service, const std::string& tenant, size_t window) : window_(window) {
    thread_ = std::thread([this, &service, tenant] {
      const Call call = {.tenant = tenant,
                         .cancelled = [this] { return Change([&] { return cancelled_; }); },
                         .cancel = [this] { Cancel(); }};
      const absl::Status status = service.RunSession(call, *this);
      Change([&] {
        // As a message, since the thread sanitizer cannot see a Status's reference count.
        SetStatus(status, ending_);
        ended_ = true;
      });
    });
  }

  ~LocalSession() override {
    Cancel();
    thread_.join();
  }

  absl::Status Open() {
    const auto lock = Await([&] { return accepted_ || ended_; });
    return accepted_ ? absl::OkStatus() : StatusOf(ending_);
  }

  Ticket Send(v1::SessionRequest request) override {
    request.set_id(++sent_);
    Change([&] { requests_.push_back(request.SerializeAsString()); });
    return Ticket{sent_};
  }

  absl::StatusOr<v1::SessionResponse> Wait(Ticket ticket) override {
    const auto id = static_cast<uint64_t>(ticket);
    const auto lock = Await([&] { return responses_.contains(id) || ended_; });
    auto node = responses_.extract(id);
    changed_.notify_all();
    if (node.empty()) return EndingLocked();
    QUIRE_RETURN_IF_ERROR(StatusOf(node.mapped()));
    return std::move(node.mapped());
  }

  absl::Status WaitAll() override {
    const auto lock = Await([&] { return answered_ == sent_ || ended_; });
    absl::Status status;
    for (const auto& [id, response] : std::exchange(responses_, {})) {
      status.Update(StatusOf(response));
    }
    if (answered_ < sent_) status.Update(EndingLocked());
    return status;
  }

  absl::Status stream_status() const override {
    const std::lock_guard lock(mutex_);
    return ended_ ? EndingLocked() : absl::OkStatus();
  }

  absl::Status Close() override {
    Change([&] { closed_ = true; });
    const auto lock = Await([&] { return ended_; });
    return StatusOf(ending_);
  }

  void Cancel() override {
    Change([&] { cancelled_ = true; });
  }

 private:
  void Accept() override {
    Change([&] { accepted_ = true; });
  }

  std::unique_ptr<EncodedMessage> Read() override {
    const auto lock = Await([&] { return !requests_.empty() || closed_ || cancelled_; });
    if (cancelled_ || requests_.empty()) return nullptr;
    auto request = std::make_unique<StringMessage>(std::move(requests_.front()));
    requests_.pop_front();
    return request;
  }

  bool Write(const google::protobuf::Message& response) override {
    const auto lock = Await([&] { return responses_.size() < window_ || cancelled_; });
    if (cancelled_) return false;
    // By position, so that a response out of order fails the test that waits for it.
    responses_[++answered_].CopyFrom(response);
    changed_.notify_all();
    return true;
  }

  absl::Status EndingLocked() const {
    return ending_.code() == 0 ? absl::FailedPreconditionError("closed") : StatusOf(ending_);
  }

  template <typename Action>
  std::invoke_result_t<Action> Change(const Action& action) {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
    return action();
  }

  std::unique_lock<std::mutex> Await(const std::function<bool()>& ready) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, ready);
    return lock;
  }

  const size_t window_;
  uint64_t sent_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> requests_;
  std::map<uint64_t, v1::SessionResponse> responses_;
  uint64_t answered_ = 0;
  bool accepted_ = false;
  bool closed_ = false;
  bool cancelled_ = false;
  bool ended_ = false;
  v1::SessionResponse ending_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ClientSession>> OpenLocalSession(Service& service,
                                                                const std::string& tenant,
                                                                size_t window) {
  auto session = std::make_unique<LocalSession>(service, tenant, window);
  QUIRE_RETURN_IF_ERROR(session->Open());
  return session;
}

}  // namespace quire
