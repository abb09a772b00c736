#include "backend/cuda/selection.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backend/cuda/shape.h"
#include "kernels/cuda/catalog.h"
#include "util/errors.h"

namespace quire {
namespace {

// Below this, looking for shared prefixes is not worth one more launch.
constexpr int kMinSharingSequences = 16;

ChosenKernel FirstThatFits(cuda::Role role, const cuda::Shape& shape, const cuda::Gpu& gpu) {
  for (const cuda::KernelSpec* spec : cuda::kCatalog) {
    if (spec->role != role || !gpu.Has(spec->needs) || !spec->Takes(shape)) continue;
    const cuda::Tile tile = spec->tile(shape, gpu);
    if (tile.shared_bytes <= gpu.shared_bytes) return {spec, tile};
  }
  return {};
}

cuda::WideModel WideModelOf(const cuda::Shape& shape, const cuda::Tile& tile,
                            const cuda::Gpu& gpu) {
  const int step_flops = 2 * tile.rows * tile.keys * (tile.key_dim + tile.value_dim);
  const int key_bytes = 2 * (tile.key_dim + (shape.latent ? 0 : tile.value_dim));
  const auto part_bytes = static_cast<float>(tile.rows * tile.value_dim) * sizeof(float);
  constexpr int kReservedBytes = 1024;  // Of shared memory, for each block.
  const int per_sm = std::min(
      tile.most_blocks, (gpu.shared_bytes + kReservedBytes) / (tile.shared_bytes + kReservedBytes));
  return {
      .blocks = gpu.sms * per_sm,
      .tile_rows = cuda::Divisor(tile.rows),
      .tile_keys = cuda::Divisor(tile.keys),
      .cached_keys = gpu.cached_bytes / key_bytes,
      .step_time = static_cast<float>(step_flops * per_sm) / gpu.rates.flops,
      .piece_time = 1 + (static_cast<float>(2 * tile.rows * tile.key_dim) / gpu.rates.read_bytes),
      .part_time = part_bytes / gpu.rates.written_bytes};
}

cuda::NarrowModel NarrowModelOf(const cuda::Shape& shape, const cuda::Tile& tile,
                                const cuda::Gpu& gpu) {
  const unsigned readers = tile.readers;
  const auto step_bytes = static_cast<float>(readers * tile.keys * HeadBytes(shape));
  // Unless the kernel merges, every SM shares in that work.
  const auto mergers = static_cast<float>(tile.merges ? 1 : gpu.sms);
  return {
      .spans = gpu.sms,
      .tile_keys = cuda::Divisor(tile.keys),
      .reader_shift = std::countr_zero(readers),
      .max_head_shift = std::countr_zero(shape.kv_heads | readers),
      .merges = tile.merges,
      .step_time = step_bytes / gpu.rates.read_bytes,
      .merge_steps = static_cast<float>(shape.value_dim) * sizeof(float) / step_bytes / mergers};
}

}  // namespace

absl::StatusOr<KernelSelection> SelectKernels(const AttentionConfig& config,
                                              const BatchLimits& limits, const cuda::Gpu& gpu) {
  const cuda::Shape shape = ShapeOf(config);
  const ChosenKernel narrow = FirstThatFits(cuda::Role::kNarrow, shape, gpu);
  const ChosenKernel wide = FirstThatFits(cuda::Role::kWide, shape, gpu);
  if (!narrow) {
    return Unimplemented(
        "no kernel for key_dim %d and value_dim %d fits %d bytes of shared memory per block; raise "
        "max_shared_bytes, or use another device",
        config.key_dim, config.value_dim, gpu.shared_bytes);
  }
  const int group = shape.group.value();
  const int64_t most_rows = int64_t{limits.max_query_len} * group;
  const int narrow_rows = narrow.tile.rows;

  KernelSelection selection;
  const bool has_wide_sequences = wide && most_rows > narrow_rows;
  // A lone sequence goes one way whatever its length, which saves a launch.
  const bool is_alone = limits.max_sequences == 1 && !config.batch_invariant;
  const bool has_narrow = !has_wide_sequences || (group <= narrow_rows && !is_alone);
  selection.shares_prefixes =
      wide && has_narrow && !config.batch_invariant &&
      config.table_form != PageTableForm::kRagged &&
      limits.max_sequences >= (has_wide_sequences ? 2 : kMinSharingSequences);
  if (has_wide_sequences || selection.shares_prefixes) {
    selection.wide = wide;
    selection.wide_model = WideModelOf(shape, wide.tile, gpu);
  }
  if (has_narrow) {
    selection.narrow = narrow;
    cuda::NarrowModel& model = selection.narrow_model = NarrowModelOf(shape, narrow.tile, gpu);
    model.max_rows = wide ? narrow_rows : INT32_MAX;
    model.tile_rows =
        cuda::Divisor(static_cast<int32_t>(std::min<int64_t>(most_rows, narrow_rows)));
    selection.fuses_append = most_rows <= narrow_rows;
  }
  selection.has_merge_kernel =
      !config.batch_invariant && !selection.wide && !selection.narrow_model.merges;
  return selection;
}

std::string KernelSelection::Describe() const {
  std::vector<std::string> names;
  if (narrow) names.emplace_back(narrow.spec->name);
  if (wide) {
    names.push_back(absl::StrFormat("%s %dx%d", wide.spec->name, wide.tile.rows, wide.tile.keys));
  }
  if (has_merge_kernel) names.emplace_back("merge");
  return absl::StrJoin(names, " + ");
}

}  // namespace quire
