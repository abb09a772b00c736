// What every C function shares: statuses out, no exception out, and handles.

#pragma once

#include <atomic>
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

// Calls back into the caller, and gives its status and message.
absl::Status RunWork(quire_work work, void* context);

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
