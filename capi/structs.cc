#include "capi/structs.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "absl/strings/str_format.h"

namespace quire::capi {
namespace {

// Far above any real struct, so that an uninitialised size is not taken for a later version.
constexpr uint32_t kMaxStructSize = 4096;

// Every struct begins with its struct_size.
constexpr size_t kFieldsStart = sizeof(uint32_t);

uint32_t SizeAt(const void* given, size_t offset) {
  uint32_t size = 0;
  std::memcpy(&size, static_cast<const char*>(given) + offset, sizeof(size));
  return size;
}

// The struct_size that the caller's `count` structs all have.
absl::StatusOr<size_t> CallersSize(const char* name, StructSizes sizes, const void* given,
                                   size_t count) {
  if (count == 0) return sizes.known;
  if (given == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is null, but its length is %d", name, count));
  }
  const uint32_t size = SizeAt(given, 0);
  if (size < sizes.first || size > kMaxStructSize) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s.struct_size is %d, but that struct has %d bytes in Quire %s; zero it, then set "
        "struct_size to its sizeof",
        name, size, sizes.known, quire_version()));
  }
  for (size_t i = 1; i < count; ++i) {
    if (const uint32_t other = SizeAt(given, i * size); other != size) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s[%d].struct_size is %d, but the first is %d; set each to the struct's sizeof", name, i,
          other, size));
    }
  }
  return size;
}

// Copies the fields that both sides have, other than struct_size.
void CopySharedFields(const char* source, size_t source_size, char* target, size_t target_size) {
  std::copy(source + kFieldsStart, source + std::min(source_size, target_size),
            target + kFieldsStart);
}

}  // namespace

absl::Status CopyStructsIn(const char* name, StructSizes sizes, const void* given, size_t count,
                           void* ours) {
  QUIRE_ASSIGN_OR_RETURN(const size_t size, CallersSize(name, sizes, given, count));
  const auto known = static_cast<uint32_t>(sizes.known);
  for (size_t i = 0; i < count; ++i) {
    const char* source = static_cast<const char*>(given) + i * size;
    if (size > known && std::any_of(source + known, source + size, [](char c) { return c != 0; })) {
      return absl::UnimplementedError(absl::StrFormat(
          "%s sets a field past the %d bytes that Quire %s knows; run with the version of libquire "
          "whose quire.h this program was compiled with, or a later one",
          name, known, quire_version()));
    }
    char* target = static_cast<char*>(ours) + i * known;
    std::memcpy(target, &known, sizeof(known));
    CopySharedFields(source, size, target, known);
  }
  return absl::OkStatus();
}

absl::Status CopyStructsOut(const char* name, StructSizes sizes, const void* ours, size_t count,
                            void* given) {
  QUIRE_ASSIGN_OR_RETURN(const size_t size, CallersSize(name, sizes, given, count));
  for (size_t i = 0; i < count; ++i) {
    CopySharedFields(static_cast<const char*>(ours) + i * sizes.known, sizes.known,
                     static_cast<char*>(given) + i * size, size);
  }
  return absl::OkStatus();
}

}  // namespace quire::capi
