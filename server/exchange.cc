#include "server/exchange.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/log.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// By how much a request that is mostly tensors may grow when it is decoded.
constexpr uint64_t kUsualGrowthBytes = 256 << 10;

// The same for any request within the limits, with room for one that is somewhat past them, which
// deserves an error that names the limit.
uint64_t MaxGrowthBytes(const v1::Limits& limits) {
  constexpr uint64_t kLongestVarint = 10;
  constexpr uint64_t kObjectsOfASequence = 8;
  constexpr uint64_t kOtherObjects = 16384;  // Such as Content.
  const uint64_t tokens = std::max(limits.max_sequence_length(), limits.max_step_tokens());
  return tokens * kLongestVarint * kDecodedIntegerBytes +
         (kObjectsOfASequence * limits.max_sequences() + kOtherObjects) * kDecodedObjectBytes;
}

}  // namespace

MessageMemory::MessageMemory(const v1::Limits& limits)
    : limits_(limits),
      requests_(limits.max_message_memory() / 4),
      parked_(TransportBytes(limits) / 2),
      responses_(limits.max_message_memory() / 4) {}

absl::StatusOr<MessageMemory::Lease> MessageMemory::ForRequest(uint64_t bytes, const Call& call) {
  if (bytes > max_message_bytes()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the request has %d bytes, but max_message_bytes is %d; send fewer tokens",
                        bytes, max_message_bytes()));
  }
  if (bytes <= kMaxUnreservedBytes) return Lease();
  return requests_.Take(std::min(bytes + kUsualGrowthBytes, max_message_bytes()), call);
}

absl::Status MessageMemory::DecodeWithin(Lease& lease, EncodedMessage& encoded, const Call& call,
                                         google::protobuf::Message& request) {
  QUIRE_ASSIGN_OR_RETURN(
      const uint64_t bytes,
      DecodedBytes(encoded, *request.GetDescriptor(), encoded.size() + MaxGrowthBytes(limits_)));
  if (bytes <= kMaxUnreservedBytes + kUsualGrowthBytes) {
    lease = {};
  } else if (bytes <= lease.bytes()) {
    lease.ShrinkTo(bytes);
  } else {
    lease = {};
    const std::optional<Lease> parked = parked_.TryTake(encoded.size());
    if (!parked) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "a request of %d bytes came unannounced while max_message_memory, %d, is taken; send "
          "Reserve before it, or try again later",
          encoded.size(), limits_.max_message_memory()));
    }
    QUIRE_ASSIGN_OR_RETURN(lease, requests_.Take(bytes, call));
  }
  return Decode(encoded, request);
}

absl::StatusOr<MessageMemory::Lease> MessageMemory::ForResponse(uint64_t bytes, const Call& call) {
  if (bytes <= kMaxUnreservedBytes) return Lease();
  return responses_.Take(2 * bytes, call);
}

Exchange::Exchange(MessageMemory& memory, Watchdog& watchdog, const Call& call,
                   Transport& transport)
    : memory_(memory), call_(call), transport_(transport), watch_(watchdog, [this] {
        EndIfPast(read_by_, "a client does not send its request, and is ended");
        EndIfPast(written_by_, "a client does not read its responses, and is ended");
      }) {}

void Exchange::EndIfPast(std::atomic<Clock::time_point>& deadline, const char* event) const {
  Clock::time_point seen = deadline;
  if (seen > Clock::now() || !deadline.compare_exchange_strong(seen, kNever)) return;
  Log(LogLevel::kWarning, event, {{"peer", call_.peer}});
  if (call_.cancel) call_.cancel();
}

absl::Status Exchange::Reserve(uint64_t bytes, const Call& waiter) {
  ReleaseRequest();  // It is only the request that asks for this.
  QUIRE_ASSIGN_OR_RETURN(reserved_, memory_.ForRequest(bytes, waiter));
  if (reserved_.bytes() > 0) read_by_ = Clock::now() + memory_.patience();
  return absl::OkStatus();
}

std::optional<absl::Status> Exchange::Receive(google::protobuf::Message& request) {
  request_ = std::move(reserved_);
  reserved_ = {};
  reading_ = true;
  const std::unique_ptr<EncodedMessage> encoded = transport_.Read();
  reading_ = false;
  read_by_ = kNever;
  if (encoded == nullptr) return std::nullopt;
  absl::Status status = memory_.DecodeWithin(request_, *encoded, call_, request);
  if (!status.ok()) DecodeId(*encoded, request);
  return status;
}

absl::Status Exchange::ReceiveOnly(google::protobuf::Message& request) {
  QUIRE_RETURN_IF_ERROR(Reserve(call_.request_bytes.value_or(memory_.max_message_bytes()), call_));
  read_by_ = Clock::now() + memory_.patience();  // However small, it holds a place among the calls.
  if (std::optional<absl::Status> status = Receive(request)) return *std::move(status);
  // If the request was too large or the call is over, the transport has told the client so already.
  QUIRE_RETURN_IF_ERROR(call_.CheckWanted());
  return InvalidArgument("the call has no %s", std::string(request.GetDescriptor()->full_name()));
}

bool Exchange::Send(const google::protobuf::Message& response) {
  written_by_ = Clock::now() + memory_.patience();
  const bool sent = transport_.Write(response);
  written_by_ = kNever;
  return sent;
}

}  // namespace quire
