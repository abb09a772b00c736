#include "capi/boundary.h"

#include <algorithm>
#include <cstdio>
#include <span>

#include "absl/strings/str_format.h"

namespace quire::capi {
namespace {

// Far above any real struct, so that an uninitialised size is not taken for a later version.
constexpr uint32_t kMaxStructSize = 4096;

quire_status ToStatus(absl::StatusCode code) {
  const auto number = static_cast<quire_status>(code);
  switch (number) {
    case QUIRE_INVALID_ARGUMENT:
    case QUIRE_NOT_FOUND:
    case QUIRE_RESOURCE_EXHAUSTED:
    case QUIRE_FAILED_PRECONDITION:
    case QUIRE_UNIMPLEMENTED:
    case QUIRE_UNAVAILABLE:
    case QUIRE_DATA_LOSS:
      return number;
    default:
      return code == absl::StatusCode::kOutOfRange ? QUIRE_INVALID_ARGUMENT : QUIRE_INTERNAL;
  }
}

}  // namespace

quire_status Report(quire_status status, std::string_view message, quire_error* error) noexcept {
  if (error != nullptr) {
    error->message[message.copy(error->message, sizeof(error->message) - 1)] = '\0';
  }
  return status;
}

quire_status Report(const absl::Status& status, quire_error* error) noexcept {
  if (status.ok()) return QUIRE_OK;
  return Report(ToStatus(status.code()), {status.message().data(), status.message().size()}, error);
}

quire_status ReportNull(const char* name, quire_error* error) noexcept {
  if (error != nullptr) {
    std::snprintf(error->message, sizeof(error->message), "%s is null, but is required", name);
  }
  return QUIRE_INVALID_ARGUMENT;
}

absl::Status CheckSize(const char* name, uint32_t given_size, size_t known_size) {
  if (given_size >= known_size && given_size <= kMaxStructSize) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s.struct_size is %d, but that struct has %d bytes in Quire %s; zero it, then set "
      "struct_size to its sizeof",
      name, given_size, known_size, quire_version()));
}

absl::Status CheckInput(const char* name, const void* given, uint32_t given_size,
                        size_t known_size) {
  QUIRE_RETURN_IF_ERROR(CheckSize(name, given_size, known_size));
  const auto unknown = std::span(static_cast<const char*>(given), given_size).subspan(known_size);
  if (std::ranges::all_of(unknown, [](char byte) { return byte == 0; })) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat(
      "%s sets a field past the %d bytes that Quire %s knows; run with the version of libquire "
      "whose quire.h this program was compiled with, or a later one",
      name, known_size, quire_version()));
}

}  // namespace quire::capi

const char* quire_version() { return QUIRE_VERSION; }
