#include "backend/feature_table.h"

#include <array>
#include <string>

#include "backend/kv_format.h"
#include "util/errors.h"

namespace quire {
namespace {

using Use = const FeatureUse&;

bool HasWindow(Use use) { return use.config.window != Window{}; }
bool HasTree(Use use) { return use.batch.tree_mask != nullptr; }
bool HasAlibi(Use use) { return use.args.alibi_slopes != nullptr; }

constexpr auto kRows = std::to_array<FeatureRow>({
    {Feature::kWindow, "window", HasWindow},
    {Feature::kLatent, "latent", [](Use use) { return use.config.latent; }},
    {Feature::kBatchInvariance, "batch_invariant",
     [](Use use) { return use.config.batch_invariant; }},
    {Feature::kQueryLengths, "q_lens", [](Use use) { return bool{use.batch.q_lens}; }},
    {Feature::kKeyStarts, "kv_starts", [](Use use) { return bool{use.batch.kv_starts}; }},
    {Feature::kSlotTable, "holds_slots", [](Use use) { return use.batch.pages.holds_slots; }},
    {Feature::kTreeMask, "tree_mask", HasTree},
    {Feature::kContextShard, "shard", [](Use use) { return use.batch.shard.world_size > 1; }},
    {Feature::kSoftCap, "soft_cap", [](Use use) { return use.args.soft_cap > 0; }},
    {Feature::kSinks, "sinks", [](Use use) { return use.args.sinks != nullptr; }},
    {Feature::kAlibi, "alibi_slopes", HasAlibi},
    {Feature::kAppend, "append", [](Use use) { return use.args.append.keys.data != nullptr; }},
    {Feature::kTreeDepths, "tree_mask with a window or alibi_slopes",
     [](Use use) { return HasTree(use) && (HasWindow(use) || HasAlibi(use)); }},
    {Feature::kKeysBeyondLimit, "kv_lens beyond max_kv_len",
     [](Use use) { return use.has_keys_beyond_limit; }},
    {Feature::kKeyRanges, "key_ranges", [](Use use) { return bool{use.batch.key_ranges}; }},
    {Feature::kTopKeys, "top_keys", [](Use use) { return IsIndex(use.config); }},
    {Feature::kSelection, "selection",
     [](Use use) { return use.config.selection.max_entries > 0 && !IsIndex(use.config); }},
    {Feature::kPackedFormats, "kv_format",
     [](Use use) { return use.config.kv_format != CacheFormat::kPlain; }},
    {Feature::kFp8Output, "output_scale", [](Use use) { return use.args.output_scale != nullptr; }},
});

}  // namespace

std::span<const FeatureRow> FeatureTable() { return kRows; }

FeatureSet AllFeatures() {
  FeatureSet all;
  for (const FeatureRow& row : kRows) all = all + FeatureSet{row.feature};
  return all;
}

absl::Status CheckFeatures(std::string_view backend, FeatureSet lacking, const FeatureUse& use) {
  if (lacking.empty()) return absl::OkStatus();
  for (const FeatureRow& row : kRows) {
    if (lacking.contains(row.feature) && row.is_needed(use)) {
      return Unimplemented("the backend %s does not compute %s; use another, such as cpu",
                           std::string(backend), row.name);
    }
  }
  return absl::OkStatus();
}

}  // namespace quire
