// A message that has arrived, and the memory that decoding it would take. That can be 40 times its
// size: two bytes make an empty entry of a list.

#pragma once

#include <google/protobuf/io/zero_copy_stream.h>
#include <google/protobuf/message.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quire {

// What DecodedBytes allows for a message, a string or an unknown field, beside its contents.
inline constexpr uint64_t kDecodedObjectBytes = 128;
// And for a byte of a list of integers: it may be a whole int32, in an array that grows twofold.
inline constexpr uint64_t kDecodedIntegerBytes = 8;

class EncodedMessage {
 public:
  virtual ~EncodedMessage() = default;

  virtual size_t size() const = 0;
  // Reads it from its start.
  virtual std::unique_ptr<google::protobuf::io::ZeroCopyInputStream> Open() = 0;
};

// A bound on the memory of `encoded` as a message of `type`, found without allocating.
// InvalidArgument if it is no such message, or, naming the field, if the bound passes `limit`.
absl::StatusOr<uint64_t> DecodedBytes(EncodedMessage& encoded,
                                      const google::protobuf::Descriptor& type, uint64_t limit);

absl::Status Decode(EncodedMessage& encoded, google::protobuf::Message& message);

// Decodes only the first field, if that is a uint64, so that a refusal can bear a request's id.
void DecodeId(EncodedMessage& encoded, google::protobuf::Message& message);

}  // namespace quire
