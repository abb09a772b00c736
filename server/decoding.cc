#include "server/decoding.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>

#include <string>

#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;

// A field begins with a tag, which holds its number and, in the low three bits, one of these.
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

uint32_t WireTypeOf(uint32_t tag) { return tag & 7; }

const FieldDescriptor* FieldOf(const Descriptor& type, uint32_t tag) {
  return type.FindFieldByNumber(static_cast<int>(tag >> 3));
}

absl::Status NotA(const Descriptor& type) {
  return InvalidArgument("the message is not a %s", std::string(type.full_name()));
}

// Walks a message's fields. The recursion is as deep as the types nest, and none contains itself.
class Scale {
 public:
  Scale(CodedInputStream& input, const Descriptor& root, uint64_t limit)
      : input_(input), root_(root), limit_(limit) {}

  uint64_t bytes() const { return bytes_; }

  absl::Status AddMessage(const Descriptor& type, int size) {  // NOLINT(misc-no-recursion)
    const CodedInputStream::Limit outer = input_.PushLimit(size);
    while (input_.BytesUntilLimit() > 0) {
      const uint32_t tag = input_.ReadTag();
      if (tag == 0) return NotA(root_);
      const FieldDescriptor* const field = FieldOf(type, tag);
      QUIRE_RETURN_IF_ERROR(WireTypeOf(tag) == kDelimited ? AddDelimited(field)
                                                          : AddNumber(field, WireTypeOf(tag)));
      if (bytes_ > limit_) {
        return InvalidArgument(
            "%s has more entries than any request within the server's limits; send fewer",
            std::string(field == nullptr ? type.full_name() : field->full_name()));
      }
    }
    input_.PopLimit(outer);
    return absl::OkStatus();
  }

 private:
  absl::Status AddNumber(const FieldDescriptor* field, uint32_t wire_type) {
    const bool is_varint = wire_type == kVarint;
    if (!is_varint && wire_type != kFixed32 && wire_type != kFixed64) return NotA(root_);
    const int width = wire_type == kFixed32 ? 4 : 8;
    uint64_t value = 0;
    if (!(is_varint ? input_.ReadVarint64(&value) : input_.Skip(width))) return NotA(root_);
    // A field that is unknown, or comes in the wrong form, is kept aside.
    bytes_ += field != nullptr && field->is_packable() ? width : kDecodedObjectBytes;
    return absl::OkStatus();
  }

  absl::Status AddDelimited(const FieldDescriptor* field) {  // NOLINT(misc-no-recursion)
    int size = 0;
    if (!input_.ReadVarintSizeAsInt(&size) || size > input_.BytesUntilLimit()) return NotA(root_);
    bytes_ += kDecodedObjectBytes;
    if (field != nullptr && field->message_type() != nullptr) {
      return AddMessage(*field->message_type(), size);
    }
    const bool integers = field != nullptr && field->type() == FieldDescriptor::TYPE_INT32;
    bytes_ += size * (integers ? kDecodedIntegerBytes : 1);
    return input_.Skip(size) ? absl::OkStatus() : NotA(root_);
  }

  CodedInputStream& input_;
  const Descriptor& root_;
  const uint64_t limit_;
  uint64_t bytes_ = 0;
};

}  // namespace

absl::StatusOr<uint64_t> DecodedBytes(EncodedMessage& encoded, const Descriptor& type,
                                      uint64_t limit) {
  const auto stream = encoded.Open();
  CodedInputStream input(stream.get());
  Scale scale(input, type, limit);
  QUIRE_RETURN_IF_ERROR(scale.AddMessage(type, static_cast<int>(encoded.size())));
  return scale.bytes();
}

absl::Status Decode(EncodedMessage& encoded, google::protobuf::Message& message) {
  if (message.ParseFromZeroCopyStream(encoded.Open().get())) return absl::OkStatus();
  return NotA(*message.GetDescriptor());
}

void DecodeId(EncodedMessage& encoded, google::protobuf::Message& message) {
  const auto stream = encoded.Open();
  CodedInputStream input(stream.get());
  const uint32_t tag = input.ReadTag();
  const FieldDescriptor* const field = FieldOf(*message.GetDescriptor(), tag);
  uint64_t id = 0;
  if (field != nullptr && field->type() == FieldDescriptor::TYPE_UINT64 &&
      WireTypeOf(tag) == kVarint && input.ReadVarint64(&id)) {
    message.GetReflection()->SetUInt64(&message, field, id);
  }
}

}  // namespace quire
