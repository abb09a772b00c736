// The C functions for backends and plans.

#include <memory>
#include <string>
#include <utility>

#include "capi/boundary.h"
#include "capi/convert.h"
#include "capi/structs.h"
#include "quire.h"
#include "quire/registry.h"
#include "quire/validation.h"
#include "util/status_macros.h"

namespace capi = quire::capi;
using capi::Call;

struct quire_plan {
  std::shared_ptr<capi::SharedBackend> shared;
  std::unique_ptr<quire::Plan> plan;
  quire::AttentionConfig config;
  quire::BatchLimits limits;
  std::string description;  // Empty until asked for: plans made for a single call never need it.
};

quire_status quire_backend_create(const char* name, const quire_backend_options* options,
                                  quire_backend** backend, quire_error* error) {
  return Call(error, {{"name", name}, {"backend", backend}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto given, capi::ReadInput("options", options));
    const quire::BackendOptions settings = {
        .device = given.device, .threads = given.threads, .kv_splits = given.kv_splits};
    auto shared = std::make_shared<capi::SharedBackend>();
    QUIRE_ASSIGN_OR_RETURN(shared->backend, quire::CreateBackend(name, settings));
    shared->name = shared->backend->name();
    *backend = new quire_backend{std::move(shared)};
    return absl::OkStatus();
  });
}

void quire_backend_destroy(quire_backend* backend) { delete backend; }

quire_status quire_backend_get_info(const quire_backend* backend, quire_backend_info* info,
                                    quire_error* error) {
  return Call(error, {{"backend", backend}, {"info", info}}, [&] {
    const capi::SharedBackend& shared = *backend->shared;
    const quire::DeviceInfo& device = shared.backend->device().info();
    return capi::WriteOutput("info",
                             {.is_cuda = device.kind == quire::DeviceKind::kCuda ? 1 : 0,
                              .device = device.index,
                              .compute_capability = device.compute_capability,
                              .name = shared.name.c_str(),
                              .device_name = device.name.c_str(),
                              .memory_bytes = device.memory_bytes,
                              .attend_calls = shared.attend_calls},
                             info);
  });
}

quire_status quire_supports(const char* name, const quire_config* config, quire_error* error) {
  return Call(error, {{"name", name}, {"config", config}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto converted, capi::ToConfig(config));
    return quire::BackendSupports(name, converted);
  });
}

quire_status quire_write_kv(quire_backend* backend, const quire_config* config,
                            const quire_write_args* args, const quire_kv* kv, void* stream,
                            quire_error* error) {
  return Call(error, {{"backend", backend}, {"config", config}, {"args", args}, {"kv", kv}},
              [&]() -> absl::Status {
                QUIRE_ASSIGN_OR_RETURN(const auto write, capi::ToWriteArgs(config, args, kv));
                return backend->shared->backend->WriteKv(write, {stream});
              });
}

quire_status quire_copy_pages(quire_backend* backend, const quire_config* config,
                              const quire_copy_args* args, const quire_kv* kv, void* stream,
                              quire_error* error) {
  return Call(error, {{"backend", backend}, {"config", config}, {"args", args}, {"kv", kv}},
              [&]() -> absl::Status {
                QUIRE_ASSIGN_OR_RETURN(const auto copy, capi::ToCopyArgs(config, args, kv));
                return backend->shared->backend->CopyPages(copy, {stream});
              });
}

quire_status quire_merge(quire_backend* backend, const quire_merge_args* args, void* stream,
                         quire_error* error) {
  return Call(error, {{"backend", backend}, {"args", args}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto merge, capi::ToMergeArgs(args));
    return backend->shared->backend->Merge(merge, {stream});
  });
}

quire_status quire_workspace_bytes(const quire_backend* backend, const quire_config* config,
                                   const quire_limits* limits, size_t* bytes, quire_error* error) {
  const auto body = [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto shape, capi::ToConfig(config));
    QUIRE_ASSIGN_OR_RETURN(const auto largest, capi::ToLimits(limits));
    QUIRE_ASSIGN_OR_RETURN(*bytes, backend->shared->backend->WorkspaceBytes(shape, largest));
    return absl::OkStatus();
  };
  return Call(error,
              {{"backend", backend}, {"config", config}, {"limits", limits}, {"bytes", bytes}},
              body);
}

quire_status quire_plan_create(quire_backend* backend, const quire_config* config,
                               const quire_limits* limits, void* workspace, size_t workspace_bytes,
                               void* stream, quire_plan** plan, quire_error* error) {
  const auto body = [&]() -> absl::Status {
    auto made = std::make_unique<quire_plan>(quire_plan{.shared = backend->shared});
    QUIRE_ASSIGN_OR_RETURN(made->config, capi::ToConfig(config));
    QUIRE_ASSIGN_OR_RETURN(made->limits, capi::ToLimits(limits));
    QUIRE_ASSIGN_OR_RETURN(made->plan,
                           made->shared->backend->Prepare(made->config, made->limits,
                                                          {workspace, workspace_bytes}, {stream}));
    *plan = made.release();
    return absl::OkStatus();
  };
  return Call(error, {{"backend", backend}, {"config", config}, {"limits", limits}, {"plan", plan}},
              body);
}

void quire_plan_destroy(quire_plan* plan) { delete plan; }

const char* quire_plan_describe(quire_plan* plan) {
  const quire_status status = Call(nullptr, {{"plan", plan}}, [&] {
    if (plan->description.empty()) plan->description = plan->plan->Describe();
    return absl::OkStatus();
  });
  return status == QUIRE_OK ? plan->description.c_str() : "";
}

quire_status quire_plan_schedule(quire_plan* plan, const quire_batch* batch, void* stream,
                                 quire_error* error) {
  return Call(error, {{"plan", plan}, {"batch", batch}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto converted, capi::ToBatch(batch));
    return plan->plan->Schedule(converted, {stream});
  });
}

quire_status quire_plan_attend(quire_plan* plan, const quire_attend_args* args, const quire_kv* kv,
                               void* stream, quire_error* error) {
  return Call(error, {{"plan", plan}, {"args", args}, {"kv", kv}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto attend, capi::ToAttendArgs(args, kv));
    QUIRE_RETURN_IF_ERROR(plan->plan->Attend(attend, {stream}));
    ++plan->shared->attend_calls;
    return absl::OkStatus();
  });
}

quire_status quire_plan_attend_once(quire_plan* plan, const quire_batch* batch,
                                    const quire_attend_args* args, const quire_kv* kv, void* stream,
                                    quire_error* error) {
  const auto body = [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto converted, capi::ToBatch(batch));
    QUIRE_ASSIGN_OR_RETURN(const auto attend, capi::ToAttendArgs(args, kv));
    QUIRE_RETURN_IF_ERROR(plan->plan->AttendOnce(converted, attend, {stream}));
    ++plan->shared->attend_calls;
    return absl::OkStatus();
  };
  return Call(error, {{"plan", plan}, {"batch", batch}, {"args", args}, {"kv", kv}}, body);
}

quire_status quire_plan_top_keys(quire_plan* plan, const quire_top_keys_args* args,
                                 const quire_kv* kv, void* stream, quire_error* error) {
  return Call(error, {{"plan", plan}, {"args", args}, {"kv", kv}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto converted, capi::ToTopKeysArgs(args, kv));
    return plan->plan->TopKeys(converted, {stream});
  });
}

quire_status quire_plan_validate(quire_plan* plan, const quire_batch* batch, int64_t num_pages,
                                 void* stream, quire_error* error) {
  return Call(error, {{"plan", plan}, {"batch", batch}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto converted, capi::ToBatch(batch));
    return quire::ValidateBatch(plan->shared->backend->device(), plan->config, plan->limits,
                                converted, num_pages, {stream});
  });
}
