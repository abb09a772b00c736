// A call's requests and responses, within the memory that the server has for messages.

#pragma once

#include <google/protobuf/message.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/v1/attention.pb.h"
#include "server/byte_budget.h"
#include "server/call.h"
#include "server/decoding.h"
#include "server/watchdog.h"

namespace quire {

// A message up to this size never waits for memory, so a decode is not held up by prefills. The
// limits on sessions and calls bound what those take.
inline constexpr uint64_t kMaxUnreservedBytes = 1 << 20;
// What a response takes beside its tensors.
inline constexpr uint64_t kResponseFramingBytes = 64;

// One call's stream. One thread may read while another writes.
class Transport {
 public:
  virtual ~Transport() = default;

  // Tells the client that it has a session. Comes before any other call.
  virtual void Accept() = 0;
  // Null at the stream's end.
  virtual std::unique_ptr<EncodedMessage> Read() = 0;
  // False once the client has gone.
  virtual bool Write(const google::protobuf::Message& response) = 0;
};

// Divides max_message_memory. Half is the transport's, for bytes that have arrived. A quarter is
// for decoded requests, and a quarter for responses, each of which exists both decoded and encoded.
// A call takes memory for its request, then staging, then memory for its response, and never waits
// for one while it holds a later one, so calls cannot deadlock. Thread-safe.
class MessageMemory {
 public:
  using Lease = ByteBudget::Lease;

  explicit MessageMemory(const v1::Limits& limits);  // They outlive it.

  static uint64_t TransportBytes(const v1::Limits& limits) {
    return limits.max_message_memory() / 2;
  }

  uint64_t max_message_bytes() const { return limits_.max_message_bytes(); }
  std::chrono::milliseconds patience() const {
    return std::chrono::milliseconds(limits_.step_timeout_ms());
  }

  // For a request of `bytes` that has not been read. ResourceExhausted past max_message_bytes.
  absl::StatusOr<Lease> ForRequest(uint64_t bytes, const Call& call);

  // Makes `lease`, which may be empty, fit the decoded request, and decodes it. ResourceExhausted
  // if it would have to wait while too many bytes of other requests do.
  absl::Status DecodeWithin(Lease& lease, EncodedMessage& encoded, const Call& call,
                            google::protobuf::Message& request);

  absl::StatusOr<Lease> ForResponse(uint64_t bytes, const Call& call);

 private:
  const v1::Limits& limits_;
  ByteBudget requests_;
  ByteBudget parked_;  // Requests that arrived unannounced, and wait in the transport's memory.
  ByteBudget responses_;
};

// Ends the call if its client takes longer than step_timeout to read a response, or to send a
// request for which memory is held. One thread may receive while another sends.
class Exchange {
 public:
  // All of these outlive it.
  Exchange(MessageMemory& memory, Watchdog& watchdog, const Call& call, Transport& transport);

  // Waits, while `waiter` is wanted, for memory for the next request, which has `bytes`.
  absl::Status Reserve(uint64_t bytes, const Call& waiter);

  // The next request, or none at the stream's end. After a refusal only its id can be relied on.
  std::optional<absl::Status> Receive(google::protobuf::Message& request);

  // Reserve and Receive, for a call that has one request.
  absl::Status ReceiveOnly(google::protobuf::Message& request);

  // The request that was received last has been destroyed.
  void ReleaseRequest() { request_ = {}; }

  // False once the client has gone.
  bool Send(const google::protobuf::Message& response);

  // Whether it is waiting for the client's next request. Any thread may ask.
  bool reading() const { return reading_; }

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  void EndIfPast(std::atomic<Clock::time_point>& deadline, const char* event) const;

  MessageMemory& memory_;
  const Call& call_;
  Transport& transport_;
  ByteBudget::Lease reserved_;
  ByteBudget::Lease request_;
  std::atomic<bool> reading_ = false;
  std::atomic<Clock::time_point> read_by_ = kNever;
  std::atomic<Clock::time_point> written_by_ = kNever;
  const Watchdog::Watch watch_;  // Last, since it reads the others.
};

}  // namespace quire
