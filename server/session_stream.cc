#include "server/session_stream.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "proto/convert.h"
#include "server/log.h"

namespace quire {
namespace {

// Enough to keep a GPU busy. It also bounds the staging that one session holds, and the kernels
// that it can put ahead of another session's.
constexpr size_t kMaxPendingReplies = 8;
// A short kernel ends before the second thread would wake. Polling for it pays only while the
// client has sent no later request that could be enqueued instead.
constexpr std::chrono::microseconds kPollTime(100);

// As the proto file names the operation's message.
std::string OperationName(v1::SessionRequest::OperationCase operation) {
  const auto* field = v1::SessionRequest::descriptor()->FindFieldByNumber(operation);
  return field == nullptr ? "Unknown" : std::string(field->message_type()->name());
}

// Completes replies and writes them, in order. The destructor waits for all of them.
class ReplyWriter {
 public:
  ReplyWriter(SessionTransport& transport, Metrics& metrics, const Call& call)
      : transport_(transport), metrics_(metrics), call_(call) {}

  ~ReplyWriter() {
    if (!thread_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  // Waits while kMaxPendingReplies are unwritten.
  void Push(Reply reply) {
    std::unique_lock lock(mutex_);
    // A client that waits for each response can find only the last one still queued.
    sends_ahead_ = sends_ahead_ || pending_.size() > 1;
    if (pending_.empty()) {
      lock.unlock();
      if (SoonReady(reply)) {
        Write(reply);
        return;
      }
      lock.lock();
    }
    if (!thread_.joinable()) thread_ = std::thread([this] { WritePending(); });
    pending_.push_back(std::move(reply));
    changed_.notify_all();
    changed_.wait(lock, [this] { return pending_.size() < kMaxPendingReplies; });
  }

  // Returns once every reply has been written or dropped.
  void Flush() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return pending_.empty(); });
  }

  bool client_gone() const { return client_gone_; }

  // Whether a write has been blocked for longer than `limit`. True once for each such write.
  bool TakeStall(Clock::duration limit) {
    Clock::time_point since = writing_since_;
    return since < Clock::now() - limit &&
           writing_since_.compare_exchange_strong(since, Clock::time_point::max());
  }

 private:
  bool SoonReady(const Reply& reply) const {
    if (reply.transfer == nullptr) return true;
    const Clock::time_point end = Clock::now() + kPollTime;
    while (!reply.transfer->Ready()) {
      if (sends_ahead_ || Clock::now() >= end) return false;
    }
    return true;
  }

  void WritePending() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return closing_ || !pending_.empty(); });
      if (pending_.empty()) return;
      Reply& reply = pending_.front();  // It stays queued, so that no later one overtakes it.
      lock.unlock();
      Write(reply);
      lock.lock();
      pending_.pop_front();
      changed_.notify_all();
    }
  }

  void Write(Reply& reply) {
    v1::SessionResponse& response = reply.response;
    if (reply.transfer != nullptr) {
      const absl::Status status = reply.transfer->Finish();
      reply.transfer.reset();  // Lets go of staging and regions before the client hears.
      if (!status.ok()) SetStatus(status, response);
    }
    const std::string operation = OperationName(reply.operation);
    const auto code = static_cast<absl::StatusCode>(response.code());
    metrics_.CountRequest(operation, code);
    if (code != absl::StatusCode::kOk) LogFailure(operation, call_.peer, StatusOf(response));
    writing_since_ = Clock::now();
    if (!client_gone_ && !transport_.Write(response)) client_gone_ = true;
    writing_since_ = Clock::time_point::max();
  }

  SessionTransport& transport_;
  Metrics& metrics_;
  const Call& call_;
  bool sends_ahead_ = false;
  std::atomic<bool> client_gone_ = false;
  std::atomic<Clock::time_point> writing_since_ = Clock::time_point::max();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Reply> pending_;
  bool closing_ = false;
  std::thread thread_;
};

Reply UndecodableReply() {
  Reply reply;
  SetStatus(absl::InvalidArgumentError(
                "the message is not a quire.v1.SessionRequest, so its id is unknown too"),
            reply.response);
  return reply;
}

}  // namespace

void ServeSession(const SessionContext& context, Watchdog& watchdog, const Call& call,
                  SessionTransport& transport) {
  Session session(context, call);
  ReplyWriter writer(transport, context.metrics, call);
  const Watchdog::Watch watch(watchdog, [&] {
    session.ExpireSteps();
    if (writer.TakeStall(std::chrono::milliseconds(context.limits.step_timeout_ms()))) {
      Log(LogLevel::kWarning, "a session does not read its responses, and is ended",
          {{"peer", call.peer}});
      if (call.cancel) call.cancel();
    }
  });

  transport.Accept();
  while (!writer.client_gone()) {
    v1::SessionRequest request;
    const SessionTransport::Received received = transport.Read(request);
    if (received == SessionTransport::Received::kEnd) break;
    writer.Push(received == SessionTransport::Received::kRequest ? session.Handle(request)
                                                                 : UndecodableReply());
  }
  writer.Flush();  // While the watchdog can still end a stall.
}

}  // namespace quire
