#include "python/native/calls.h"

#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>
#include <type_traits>
#include <utility>

#include "python/native/batch.h"
#include "python/native/kv.h"
#include "python/native/sparse.h"
#include "python/native/translate.h"

namespace quire::python {
namespace {

struct Backends {
  std::mutex mutex;
  std::map<std::pair<Place, BackendChoice>, quire_backend*> made;
};

// A forked child has none of its parent's threads, so it abandons those backends for its own.
Backends& ProcessBackends() {
  static Backends* backends = [] {
    pthread_atfork(nullptr, nullptr, [] { backends = new Backends; });
    return new Backends;
  }();
  return *backends;
}

quire_backend_info InfoOf(const quire_backend* backend) {
  quire_backend_info info = {.struct_size = sizeof(info)};
  Check(quire_backend_get_info, backend, &info);
  return info;
}

BackendChoice Resolved(BackendChoice choice, Place place) {
  if (choice.name == "auto") choice.name = place.is_cuda() ? "cuda" : "cpu";
  if (place.is_cuda()) choice.threads = 0;
  return choice;
}

quire_backend* CreateBackend(const BackendChoice& choice, Place place) {
  if ((choice.name == "cuda") != place.is_cuda()) {
    Refuse("backend is '", choice.name, "', which does not run on arrays that are on ", place);
  }
  const quire_backend_options options = {.struct_size = sizeof(options),
                                         .device = place.is_cuda() ? place.index : 0,
                                         .threads = choice.threads,
                                         .kv_splits = choice.kv_splits};
  quire_backend* backend = nullptr;
  Check(quire_backend_create, choice.name.c_str(), &options, &backend);
  return backend;
}

bool Appends(const Arguments& arguments) { return arguments.Find("new_k") != nullptr; }
bool IsTopKeys(const Arguments& arguments) { return arguments.Find("index_cache") != nullptr; }

}  // namespace

quire_backend* GetBackend(const BackendChoice& choice, Place place) {
  Backends& backends = ProcessBackends();
  const std::scoped_lock lock(backends.mutex);
  const std::pair key(place, Resolved(choice, place));
  if (const auto found = backends.made.find(key); found != backends.made.end()) {
    return found->second;
  }
  return backends.made.emplace(key, CreateBackend(key.second, place)).first->second;
}

uint64_t CountAttendCalls() {
  Backends& backends = ProcessBackends();
  const std::scoped_lock lock(backends.mutex);
  uint64_t calls = 0;
  for (const auto& [key, backend] : backends.made) calls += InfoOf(backend).attend_calls;
  return calls;
}

size_t WorkspaceBytes(const quire_backend* backend, const quire_config& config,
                      const quire_limits& limits) {
  size_t bytes = 0;
  Check(quire_workspace_bytes, backend, &config, &limits, &bytes);
  return bytes;
}

Plan::Plan(quire_backend* backend, const quire_config& config, const quire_limits& limits,
           const Tensor& workspace, void* stream)
    : config_(config), place_(workspace.place) {
  RequireType(workspace, {Type::kUint8});
  if (workspace.rank != 1) Refuse(ShapeOf{&workspace}, ", but must be one-dimensional");
  RequireContiguousLastAxis(workspace);
  RequireWritable(workspace);
  quire_plan* plan = nullptr;
  Check(quire_plan_create, backend, &config, &limits, workspace.data,
        static_cast<size_t>(workspace.shape[0]), stream, &plan);
  plan_.reset(plan);
}

void Plan::Schedule(const Arguments& arguments, void* stream) {
  batch_.reset();  // After a failure, attending must not use the step before.
  arguments.RequirePlace(place_, "the plan");
  const quire_batch batch = ToBatch(arguments, config_);
  arguments.RefuseUnread();
  Check(quire_plan_schedule, plan_.get(), &batch, stream);
  batch_ = batch;
}

bool Plan::IsScheduled(const Arguments& arguments) const {
  static_assert(std::has_unique_object_representations_v<quire_batch>);
  const quire_batch batch = ToBatch(arguments, config_);
  return batch_ && std::memcmp(&*batch_, &batch, sizeof(batch)) == 0;
}

void Plan::Attend(const Arguments& arguments, void* stream) {
  arguments.RequirePlace(place_, "the plan");
  const quire_attend_args args = ToAttendArgs(arguments, config_, scheduled());
  const quire_kv kv = ToKv(arguments, {}, config_, Appends(arguments));
  arguments.RefuseUnread();
  // The host's kernels trust the batch as it was when scheduled, and Python may have edited it.
  if (!place_.is_cuda()) Check(quire_plan_schedule, plan_.get(), &scheduled(), stream);
  Check(quire_plan_attend, plan_.get(), &args, &kv, stream);
}

void Plan::TopKeys(const Arguments& arguments, void* stream) {
  if (config_.kv_format != QUIRE_INDEX_132) {
    Refuse("top_keys needs a plan whose config has kv_format='index132'");
  }
  arguments.RequirePlace(place_, "the plan");
  const quire_top_keys_args args = ToTopKeysArgs(arguments, config_, scheduled());
  const quire_kv kv = ToKv(arguments, kIndexCacheNames, config_, /*written=*/false);
  arguments.RefuseUnread();
  if (!place_.is_cuda()) Check(quire_plan_schedule, plan_.get(), &scheduled(), stream);
  CheckWithNames(kIndexCacheNames, quire_plan_top_keys, plan_.get(), &args, &kv, stream);
}

void Plan::Validate(int64_t num_pages, void* stream) {
  Check(quire_plan_validate, plan_.get(), &scheduled(), num_pages, stream);
}

const quire_batch& Plan::scheduled() const {
  if (!batch_) throw Error(QUIRE_FAILED_PRECONDITION, "the plan has no batch; call schedule first");
  return *batch_;
}

Attention::Attention(const BackendChoice& choice, const Arguments& arguments, void* stream)
    : backend_(GetBackend(choice, arguments.place())),
      stream_(stream),
      config_(IsTopKeys(arguments) ? InferTopKeysConfig(arguments)
                                   : InferAttentionConfig(arguments)),
      kv_(ToKv(arguments, CacheNamesOf(arguments), config_, Appends(arguments))),
      batch_(ToBatch(arguments, config_)),
      limits_(InferLimits(arguments, config_, batch_)),
      validate_(arguments.Integer("validate") != 0) {
  if (batch_.num_tokens == 0) return;
  if (IsTopKeys(arguments)) {
    top_keys_ = ToTopKeysArgs(arguments, config_, batch_);
  } else {
    args_ = ToAttendArgs(arguments, config_, batch_);
  }
  arguments.RefuseUnread();
}

std::string Attention::PlanKey() const {
  std::string key;
  const auto append = [&key](const auto* part) {
    key.append(reinterpret_cast<const char*>(part), sizeof(*part));  // NOLINT(*-sizeof-expression)
  };
  append(&backend_);
  append(&stream_);
  append(&config_);
  append(&limits_);
  return key;
}

void Attention::Run(Plan& plan) const {
  if (batch_.num_tokens == 0) return;
  quire_plan* handle = plan.plan_.get();
  if (validate_) Check(quire_plan_validate, handle, &batch_, kv_.num_pages, stream_);
  if (top_keys_) {
    Check(quire_plan_schedule, handle, &batch_, stream_);
    CheckWithNames(kIndexCacheNames, quire_plan_top_keys, handle, &*top_keys_, &kv_, stream_);
  } else {
    Check(quire_plan_attend_once, handle, &batch_, &args_, &kv_, stream_);
  }
}

void RunUnplanned(std::string_view function, const BackendChoice& choice,
                  const Arguments& arguments, void* stream) {
  quire_backend* backend = GetBackend(choice, arguments.place());
  if (function == "merge") {
    const quire_merge_args args = ToMergeArgs(arguments);
    arguments.RefuseUnread();
    Check(quire_merge, backend, &args, stream);
    return;
  }
  arguments.Get("k_cache");  // Without it, `k` would be taken for the cache.
  const bool copies = function == "copy_pages";
  const quire_config config = copies ? InferCopyConfig(arguments) : InferWriteConfig(arguments);
  const quire_kv kv = ToKv(arguments, kWriteKvCacheNames, config, /*written=*/true);
  if (copies) {
    const quire_copy_args args = ToCopyArgs(arguments);
    arguments.RefuseUnread();
    CheckWithNames(kWriteKvCacheNames, quire_copy_pages, backend, &config, &args, &kv, stream);
    return;
  }
  const quire_write_args args = ToWriteArgs(arguments, config);
  arguments.RefuseUnread();
  CheckWithNames(kWriteKvCacheNames, quire_write_kv, backend, &config, &args, &kv, stream);
}

}  // namespace quire::python
