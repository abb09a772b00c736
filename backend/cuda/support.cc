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
  if (range.least == range.most) return absl::StrFormat("%d", range.most);
  return absl::StrFormat("%d to %d", range.least, range.most);
}

// Every card must be able to run whatever the backend accepts, whatever the batch.
bool ServesEveryCard(const cuda::KernelSpec& spec, cuda::Role role) {
  return spec.role == role && spec.needs == 0;
}

absl::Status RefuseDims(const cuda::Shape& shape, cuda::Role role) {
  std::vector<std::string> offers;
  for (const cuda::KernelSpec* spec : cuda::kCatalog) {
    if (!ServesEveryCard(*spec, role) || spec->latent != shape.latent) continue;
    offers.push_back(absl::StrFormat("key_dim %s and value_dim %s", Words(spec->key_dims),
                                     Words(spec->value_dims)));
  }
  return Unimplemented("cuda takes %s%s%s, not %d and %d",
                       role == cuda::Role::kSparse ? "a selection over " : "",
                       shape.latent ? "a latent cache of " : "", absl::StrJoin(offers, ", or "),
                       shape.key_dim, shape.value_dim);
}

absl::Status RefuseTypes(const AttentionConfig& config, const cuda::KernelSpec& spec) {
  if (FormatOf(config).packed()) {
    return Unimplemented("cuda cannot attend with query_type %s over kv_format %s; use bf16",
                         DTypeName(config.query_type), CacheFormatName(config.kv_format));
  }
  std::vector<std::string> offers;
  for (const cuda::Types& types : spec.types) {
    if (types.query != ElementOf(config.query_type) || types.kv == cuda::Element::kPacked) continue;
    offers.emplace_back(NameOf(types.kv));
  }
  return Unimplemented(
      "cuda cannot attend with query_type %s over %s of kv_type %s; use %s",
      DTypeName(config.query_type), config.latent ? "a latent cache" : "a cache",
      DTypeName(config.kv_type),
      offers.empty() ? "16-bit queries" : "kv_type " + absl::StrJoin(offers, " or "));
}

absl::Status CheckLists(const AttentionConfig& config) {
  const SelectionShape& lists = config.selection;
  if (IsIndex(config) &&
      (config.query_heads > cuda::kIndexColumns || lists.max_entries > cuda::kMaxTopKeys)) {
    return Unimplemented(
        "query_heads is %d and selection.max_entries %d; cuda's TopKeys takes at most %d and %d",
        config.query_heads, lists.max_entries, cuda::kIndexColumns, cuda::kMaxTopKeys);
  }
  constexpr int64_t kMostKeys = cuda::kUnbounded / 2;
  const int64_t keys = (int64_t{lists.max_entries} * lists.span) + lists.max_extra_entries;
  if (keys <= kMostKeys) return absl::OkStatus();
  return Unimplemented("a selection lists %d keys; cuda takes at most %d", keys, kMostKeys);
}

}  // namespace

absl::Status CudaSupports(const AttentionConfig& config) {
  const cuda::Shape shape = ShapeOf(config);
  const cuda::Role role = RoleOf(config);
  const cuda::KernelSpec* nearest = nullptr;
  for (const cuda::KernelSpec* spec : cuda::kCatalog) {
    if (!ServesEveryCard(*spec, role) || !spec->TakesDims(shape)) continue;
    if (spec->Takes(shape)) return CheckLists(config);
    nearest = spec;
  }
  return nearest == nullptr ? RefuseDims(shape, role) : RefuseTypes(config, *nearest);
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
