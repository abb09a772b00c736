#include "capi/boundary.h"

#include <cstdio>

#include "quire/interrupt.h"

namespace quire::capi {
namespace {

quire_status ToStatus(absl::StatusCode code) {
  const auto number = static_cast<quire_status>(code);
  switch (number) {
    case QUIRE_CANCELLED:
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

absl::Status RunWork(quire_work work, void* context) {
  quire_error error = {"the caller's work failed"};
  const quire_status status = work(context, &error);
  error.message[sizeof(error.message) - 1] = '\0';
  return {static_cast<absl::StatusCode>(status), error.message};
}

}  // namespace quire::capi

const char* quire_version() { return QUIRE_VERSION; }

quire_status quire_run_interruptibly(quire_work work, quire_poll should_stop, void* context,
                                     quire_error* error) {
  const auto body = [&] {
    const quire::InterruptScope scope([&] { return should_stop(context) != 0; });
    return quire::capi::RunWork(work, context);
  };
  return quire::capi::Call(error,
                           {{"work", reinterpret_cast<const void*>(work)},
                            {"should_stop", reinterpret_cast<const void*>(should_stop)}},
                           body);
}
