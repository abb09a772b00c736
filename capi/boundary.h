// What every C function shares: statuses out, no exception out, and versioned structs in and out.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire.h"
#include "quire/backend.h"
#include "util/status_macros.h"

namespace quire::capi {

// Every handle shares ownership of this, which lets callers destroy handles in any order.
struct SharedBackend {
  std::unique_ptr<AttentionBackend> backend;
  std::string name;
  std::atomic<uint64_t> attend_calls = 0;
};

// Copies `message` to `error`, if there is one, and returns `status`.
quire_status Report(quire_status status, std::string_view message, quire_error* error) noexcept;
quire_status Report(const absl::Status& status, quire_error* error) noexcept;

struct Required {
  const char* name;
  const void* pointer;
};

quire_status ReportNull(const char* name, quire_error* error) noexcept;

// Runs `body`, which returns an absl::Status, unless one of `required` is null.
template <typename Body>
quire_status Call(quire_error* error, std::initializer_list<Required> required,
                  const Body& body) noexcept {
  for (const Required& argument : required) {
    if (argument.pointer == nullptr) return ReportNull(argument.name, error);
  }
  try {
    return Report(body(), error);
  } catch (const std::bad_alloc&) {
    return Report(QUIRE_RESOURCE_EXHAUSTED, "the host is out of memory", error);
  } catch (const std::exception& exception) {
    return Report(QUIRE_INTERNAL, exception.what(), error);
  } catch (...) {
    return Report(QUIRE_INTERNAL, "an exception of unknown type", error);
  }
}

// No struct has grown yet, so `known_size` is also the least size that a caller may give. When one
// grows, the functions below need its first size as well, and must treat the rest as zero.
absl::Status CheckSize(const char* name, uint32_t given_size, size_t known_size);

// Also refuses a caller with a later header who has set a field that this library lacks.
absl::Status CheckInput(const char* name, const void* given, uint32_t given_size,
                        size_t known_size);

template <typename Struct>
absl::Status CheckInput(const char* name, const Struct& given) {
  return CheckInput(name, &given, given.struct_size, sizeof(Struct));
}

// Leaves alone the caller's struct_size, and any later fields that this library lacks.
template <typename Struct>
absl::Status WriteOutput(const char* name, Struct value, Struct& output) {
  QUIRE_RETURN_IF_ERROR(CheckSize(name, output.struct_size, sizeof(Struct)));
  value.struct_size = output.struct_size;
  output = value;
  return absl::OkStatus();
}

// Gives the caller a new handle that owns `value`.
template <typename Handle, typename Value>
absl::Status NewHandle(const std::shared_ptr<SharedBackend>& shared, absl::StatusOr<Value> value,
                       Handle** handle) {
  if (!value.ok()) return value.status();
  *handle = new Handle{shared, *std::move(value)};
  return absl::OkStatus();
}

}  // namespace quire::capi

struct quire_backend {
  std::shared_ptr<quire::capi::SharedBackend> shared;
};
