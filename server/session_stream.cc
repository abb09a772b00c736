#include "server/session_stream.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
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
  ReplyWriter(Exchange& exchange, Metrics& metrics, const Call& call)
      : exchange_(exchange), metrics_(metrics), call_(call) {}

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

  bool client_gone() const { return client_gone_; }

  bool idle() {
    const std::lock_guard lock(mutex_);
    return pending_.empty();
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
    absl::StatusOr<ByteBudget::Lease> memory = ByteBudget::Lease();
    if (reply.transfer != nullptr) {
      memory = reply.transfer->Finish(call_);
      reply.transfer.reset();  // Lets go of staging and regions before the client hears.
      if (!memory.ok()) SetStatus(memory.status(), response);
    }
    const std::string operation = OperationName(reply.operation);
    const auto code = static_cast<absl::StatusCode>(response.code());
    metrics_.CountRequest(operation, code);
    if (code != absl::StatusCode::kOk) LogFailure(operation, call_.peer, StatusOf(response));
    if (!client_gone_ && !exchange_.Send(response)) client_gone_ = true;
    response.clear_result();  // Before its lease ends.
  }

  Exchange& exchange_;
  Metrics& metrics_;
  const Call& call_;
  bool sends_ahead_ = false;
  std::atomic<bool> client_gone_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Reply> pending_;
  bool closing_ = false;
  std::thread thread_;
};

// The answer to the next request, or none at the stream's end.
std::optional<Reply> AnswerNext(Exchange& exchange, Session& session) {
  v1::SessionRequest request;
  const std::optional<absl::Status> received = exchange.Receive(request);
  if (!received) return std::nullopt;
  if (received->ok()) return session.Handle(request);
  Reply refusal;
  refusal.response.set_id(request.id());
  SetStatus(*received, refusal.response);
  return refusal;
}

}  // namespace

void ServeSession(const SessionContext& context, Watchdog& watchdog, const Call& call,
                  Transport& transport) {
  Exchange exchange(context.access.messages, watchdog, call, transport);
  Session session(context, exchange, call);
  ReplyWriter writer(exchange, context.metrics, call);
  Clock::time_point last_check = Clock::now();
  const Watchdog::Watch watch(watchdog, [&] {
    const Clock::time_point since = std::exchange(last_check, Clock::now());
    // While the server owes a response, the silence is its own.
    if (exchange.reading() && writer.idle()) session.CountSilence(since);
  });

  transport.Accept();
  while (!writer.client_gone()) {
    std::optional<Reply> reply = AnswerNext(exchange, session);
    if (!reply) break;
    exchange.ReleaseRequest();
    writer.Push(*std::move(reply));
  }
}

}  // namespace quire
