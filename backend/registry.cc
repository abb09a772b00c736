#include "quire/registry.h"

#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "backend/checked_backend.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/support.h"
#include "backend/reference/reference_backend.h"
#include "quire/validation.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr std::string_view kAuto = "auto";

struct Registry {
  std::mutex mutex;
  std::map<std::string, BackendFactory, std::less<>> factories = {
      {"cpu", CreateCpuBackend},
      {"cuda", CreateCudaBackend},
      {"reference", CreateReferenceBackend},
  };
};

Registry& GetRegistry() {
  // Never destroyed, so that it can be used while other statics are.
  static auto* const registry = new Registry;
  return *registry;
}

bool IsBuiltInHost(std::string_view name) { return name == "cpu" || name == "reference"; }

bool SetsCudaOption(const BackendOptions& options) {
  return options.device != 0 || options.force_sm80 || options.max_shared_bytes != 0 ||
         options.without != GpuFeatures{};
}

// A copy, so that a factory runs unlocked and may itself create a backend.
BackendFactory FindFactory(std::string_view name) {
  Registry& registry = GetRegistry();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.factories.find(name);
  return found == registry.factories.end() ? nullptr : found->second;
}

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateByName(std::string_view name,
                                                               const BackendOptions& options) {
  const BackendFactory factory = FindFactory(name);
  if (!factory) {
    return absl::NotFoundError(absl::StrFormat("there is no backend \"%s\"; use auto, %s",
                                               absl::CHexEscape(std::string(name)),
                                               absl::StrJoin(BackendNames(), ", ")));
  }
  if (IsBuiltInHost(name) && SetsCudaOption(options)) {
    return InvalidArgument(
        "device, force_sm80, without and max_shared_bytes are options of cuda; leave them unset "
        "for %s",
        std::string(name));
  }
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<AttentionBackend> backend, factory(options));
  if (backend == nullptr) return absl::InternalError("the backend's factory returned null");
  return WithValidation(std::move(backend));
}

}  // namespace

absl::Status RegisterBackend(std::string name, BackendFactory factory) {
  if (name.empty() || !factory) return InvalidArgument("a backend needs a name and a factory");
  Registry& registry = GetRegistry();
  const std::scoped_lock lock(registry.mutex);
  if (name == kAuto || registry.factories.contains(name)) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "the backend name \"%s\" is taken; choose another", absl::CHexEscape(name)));
  }
  registry.factories.emplace(std::move(name), std::move(factory));
  return absl::OkStatus();
}

std::vector<std::string> BackendNames() {
  Registry& registry = GetRegistry();
  const std::scoped_lock lock(registry.mutex);
  std::vector<std::string> names;
  names.reserve(registry.factories.size());
  for (const auto& [name, factory] : registry.factories) names.push_back(name);
  return names;
}

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateBackend(std::string_view name,
                                                                const BackendOptions& options) {
  if (options.device < 0 || options.threads < 0 || options.kv_splits < 0) {
    return InvalidArgument("device is %d, threads %d and kv_splits %d; none may be negative",
                           options.device, options.threads, options.kv_splits);
  }
  if (name != kAuto) return CreateByName(name, options);
  auto cuda = CreateByName("cuda", options);
  // Whoever sets an option of cuda wants a GPU, and is better served by the reason there is none.
  if (SetsCudaOption(options) || !absl::IsUnavailable(cuda.status())) return cuda;
  return CreateByName("cpu", options);
}

absl::Status BackendSupports(std::string_view name, const AttentionConfig& config) {
  QUIRE_RETURN_IF_ERROR(ValidateConfig(config));
  if (name == "cuda") return CudaSupports(config);
  if (!IsBuiltInHost(name)) {
    return absl::NotFoundError(
        absl::StrFormat("\"%s\" is not a built-in backend; use cpu, cuda or reference",
                        absl::CHexEscape(std::string(name))));
  }
  QUIRE_ASSIGN_OR_RETURN(const auto backend, CreateByName(name, {.threads = 1}));
  return backend->Supports(config);
}

}  // namespace quire
