#include "backend/cuda/support.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backend/cuda/shape.h"
#include "kernels/cuda/catalog.h"
#include "quire/dtype.h"
#include "util/errors.h"

namespace quire {
namespace {

std::string Words(const cuda::DimRange& range) {
  return absl::StrFormat("%s%d", range.least < range.most ? "up to " : "", range.most);
}

// Every card must be able to run whatever the backend accepts, whatever the batch.
bool ServesEveryCard(const cuda::KernelSpec& spec) {
  return spec.role == cuda::Role::kNarrow && spec.needs == 0;
}

absl::Status RefuseDims(const cuda::Shape& shape) {
  std::vector<std::string> offers;
  for (const cuda::KernelSpec* spec : cuda::kCatalog) {
    if (!ServesEveryCard(*spec) || spec->latent != shape.latent) continue;
    offers.push_back(absl::StrFormat("key_dim %s and value_dim %s", Words(spec->key_dims),
                                     Words(spec->value_dims)));
  }
  return Unimplemented("cuda takes %s%s, not %d and %d", shape.latent ? "a latent cache of " : "",
                       absl::StrJoin(offers, ", or "), shape.key_dim, shape.value_dim);
}

absl::Status RefuseTypes(const AttentionConfig& config, const cuda::KernelSpec& spec) {
  std::vector<std::string> offers;
  for (const cuda::Types& types : spec.types) {
    if (types.query == ElementOf(config.query_type)) offers.emplace_back(InfoOf(types.kv).name);
  }
  return Unimplemented(
      "cuda cannot attend with query_type %s over %s of kv_type %s; use %s",
      DTypeName(config.query_type), config.latent ? "a latent cache" : "a cache",
      DTypeName(config.kv_type),
      offers.empty() ? "16-bit queries" : "kv_type " + absl::StrJoin(offers, " or "));
}

}  // namespace

absl::Status CudaSupports(const AttentionConfig& config) {
  const cuda::Shape shape = ShapeOf(config);
  const cuda::KernelSpec* nearest = nullptr;
  for (const cuda::KernelSpec* spec : cuda::kCatalog) {
    if (!ServesEveryCard(*spec) || !spec->TakesDims(shape)) continue;
    if (spec->Takes(shape)) return absl::OkStatus();
    nearest = spec;
  }
  return nearest == nullptr ? RefuseDims(shape) : RefuseTypes(config, *nearest);
}

std::vector<CardSupport> CudaCards() {
  constexpr int kRunOn = 90;
  std::vector<CardSupport> cards;
  for (const cuda::Arch& arch : cuda::kArchs) {
    const cuda::Gpu gpu = {arch};
    CardSupport& card = cards.emplace_back(CardSupport{.capability = arch.capability,
                                                       .names = arch.cards,
                                                       .has_been_run = arch.capability == kRunOn});
    for (const auto& [feature, name] : {std::pair(cuda::kFp8Conversion, "FP8 conversion"),
                                        {cuda::kEarlyLaunch, "early launch"},
                                        {cuda::kTensorCopies, "tensor copies"},
                                        {cuda::kClusters, "clusters"},
                                        {cuda::kWgmma, "`wgmma`"}}) {
      if (gpu.Has(feature)) card.features.emplace_back(name);
    }
    for (const cuda::KernelSpec* spec : cuda::kCatalog) {
      if (gpu.Has(spec->needs)) card.kernels.emplace_back(spec->name);
    }
  }
  return cards;
}

}  // namespace quire
