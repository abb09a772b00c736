#include "backend/cuda/selection.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "util/errors.h"

namespace quire {
namespace {

// What one SM of an H200 does in a microsecond when it has the memory or the power to itself.
constexpr float kBytesPerSm = 55e3;
constexpr float kWrittenBytesPerSm = 35e3;
constexpr float kFlopsPerSm = 5e6;
constexpr int kCachedBytes = 32 << 20;

// Below this, looking for shared prefixes is not worth one more launch.
constexpr int kMinSharingSequences = 16;

void SelectWide(const cuda::Shape& shape, const GpuBudget& gpu, KernelSelection& selection) {
  const auto offer = [&](WideKernel kernel, const cuda::WideTile& tile) {
    if (selection.wide != WideKernel::kNone || tile.shared_bytes() > gpu.shared_bytes) return;
    selection.wide = kernel;
    selection.wide_tile = tile;
  };
  if (shape.latent) {
    if (gpu.hopper) offer(WideKernel::kSm90Latent, cuda::Sm90LatentTile());
  } else if (shape.query_type != cuda::Element::kFloat) {
    const cuda::PrefillDims dims = cuda::PrefillDimsFor(shape);
    if (gpu.hopper) offer(WideKernel::kSm90Prefill, cuda::Sm90PrefillTile(dims));
    offer(WideKernel::kSm80Prefill, cuda::Sm80PrefillTile(dims));
  }
}

cuda::WideModel ModelOf(const cuda::WideTile& tile, const GpuBudget& gpu) {
  const int step_flops = 2 * tile.rows * tile.keys * (tile.key_dim + tile.value_dim);
  const int key_bytes = (tile.key_bytes() + tile.value_bytes()) / tile.keys;
  const auto part_bytes = static_cast<float>(tile.rows * tile.value_dim) * sizeof(float);
  constexpr int kReservedBytes = 1024;  // Of shared memory, for each block.
  const int per_sm = std::min(tile.most_blocks, (gpu.shared_bytes + kReservedBytes) /
                                                    (tile.shared_bytes() + kReservedBytes));
  return {.blocks = gpu.sms * per_sm,
          .tile_rows = cuda::Divisor(tile.rows),
          .tile_keys = cuda::Divisor(tile.keys),
          .cached_keys = kCachedBytes / key_bytes,
          .step_time = static_cast<float>(step_flops * per_sm) / kFlopsPerSm,
          .piece_time = 1 + (static_cast<float>(tile.query_bytes()) / kBytesPerSm),
          .part_time = part_bytes / kWrittenBytesPerSm};
}

cuda::NarrowModel ModelOf(const cuda::Shape& shape, int tile_keys, unsigned readers) {
  const int key_dims = shape.key_dim + (shape.latent ? 0 : shape.value_dim);
  const auto step_bytes =
      static_cast<float>(readers * tile_keys * key_dims * BytesOf(shape.kv_type));
  return {.tile_keys = cuda::Divisor(tile_keys),
          .reader_shift = std::countr_zero(readers),
          .step_time = step_bytes / kBytesPerSm,
          .merge_steps = static_cast<float>(shape.value_dim) * sizeof(float) / step_bytes};
}

void SelectGqaDecode(const cuda::Shape& shape, const GpuBudget& gpu, KernelSelection& selection) {
  const cuda::GqaDecodeTile tile = cuda::GqaDecodeTileFor(shape);
  selection.narrow = NarrowKernel::kGqa;
  int warps = cuda::kMaxNarrowWarps;
  while (tile.shared_bytes(warps) > gpu.shared_bytes && warps > 2) warps /= 2;
  selection.narrow_warps = warps;
  selection.narrow_shared_bytes = tile.shared_bytes(warps);
  const unsigned readers = warps;
  selection.narrow_model = ModelOf(shape, tile.keys(), readers);
  selection.narrow_model.max_head_shift = std::countr_zero(shape.kv_heads | readers);
  selection.narrow_model.merges = true;
}

void SelectLatentDecode(const cuda::Shape& shape, const GpuBudget& gpu,
                        KernelSelection& selection) {
  using Tile = cuda::LatentDecodeTile;
  selection.narrow = NarrowKernel::kLatent;
  const bool is_roomy = Tile::shared_bytes(Tile::kManyStages) <= gpu.shared_bytes;
  selection.narrow_stages = is_roomy ? Tile::kManyStages : Tile::kFewStages;
  selection.narrow_warps = Tile::kThreads / cuda::kWarpSize;
  selection.narrow_shared_bytes = Tile::shared_bytes(selection.narrow_stages);
  selection.narrow_model = ModelOf(shape, Tile::kKeys, 1);
  // Every SM shares in the merge.
  selection.narrow_model.merge_steps /= static_cast<float>(gpu.sms);
}

// The most rows that the narrow kernel can take at once.
int NarrowRows(const cuda::Shape& shape) {
  if (shape.latent) return cuda::kNarrowRows;
  return shape.query_type == cuda::Element::kFloat ? cuda::kRowsPerMma
                                                   : cuda::GqaDecodeTileFor(shape).rows();
}

}  // namespace

cuda::Element ElementOf(DType type) {
  if (type == DType::kFloat16) return cuda::Element::kHalf;
  if (type == DType::kBFloat16) return cuda::Element::kBFloat16;
  return type == DType::kFloat32 ? cuda::Element::kFloat : cuda::Element::kFp8;
}

cuda::Shape ShapeOf(const AttentionConfig& config) {
  return {.kv_heads = config.kv_heads,
          .group = cuda::Divisor(config.query_heads / config.kv_heads),
          .key_dim = config.key_dim,
          .value_dim = config.value_dim,
          .query_type = ElementOf(config.query_type),
          .kv_type = ElementOf(config.kv_type),
          .latent = config.latent};
}

absl::StatusOr<KernelSelection> SelectKernels(const AttentionConfig& config,
                                              const BatchLimits& limits, const GpuBudget& gpu) {
  const cuda::Shape shape = ShapeOf(config);
  const int group = shape.group.value();
  const int64_t most_rows = int64_t{limits.max_query_len} * group;
  const int narrow_rows = NarrowRows(shape);

  KernelSelection selection;
  SelectWide(shape, gpu, selection);
  const bool can_be_wide = selection.wide != WideKernel::kNone;
  const bool has_wide_sequences = can_be_wide && most_rows > narrow_rows;
  // A lone sequence goes one way whatever its length, which saves a launch.
  const bool is_alone = limits.max_sequences == 1 && !config.batch_invariant;
  const bool has_narrow = !has_wide_sequences || (group <= narrow_rows && !is_alone);
  selection.shares_prefixes =
      can_be_wide && has_narrow && !config.batch_invariant &&
      config.table_form != PageTableForm::kRagged &&
      limits.max_sequences >= (has_wide_sequences ? 2 : kMinSharingSequences);
  if (has_wide_sequences || selection.shares_prefixes) {
    selection.wide_model = ModelOf(selection.wide_tile, gpu);
  } else {
    selection.wide = WideKernel::kNone;
  }

  if (has_narrow) {
    (shape.latent ? SelectLatentDecode : SelectGqaDecode)(shape, gpu, selection);
    cuda::NarrowModel& model = selection.narrow_model;
    model.spans = gpu.sms;
    model.max_rows = can_be_wide ? narrow_rows : INT32_MAX;
    model.tile_rows =
        cuda::Divisor(static_cast<int32_t>(std::min<int64_t>(most_rows, narrow_rows)));
    selection.fuses_append = most_rows <= narrow_rows;
    if (selection.narrow_shared_bytes > gpu.shared_bytes) {
      return Unimplemented(
          "key_dim %d and value_dim %d need %d bytes of shared memory per block, and this device "
          "allows %d; raise max_shared_bytes, or use another device",
          config.key_dim, config.value_dim, selection.narrow_shared_bytes, gpu.shared_bytes);
    }
  }
  selection.has_merge_kernel = !config.batch_invariant && selection.wide == WideKernel::kNone &&
                               !selection.narrow_model.merges;
  return selection;
}

std::string KernelSelection::Describe() const {
  std::vector<std::string> names;
  if (narrow != NarrowKernel::kNone) {
    names.push_back(absl::StrFormat("%s decode", narrow == NarrowKernel::kGqa ? "gqa" : "mla"));
  }
  if (wide != WideKernel::kNone) {
    names.push_back(
        absl::StrFormat("%s %s %dx%d", wide == WideKernel::kSm80Prefill ? "sm80" : "sm90",
                        wide_tile.latent ? "mla" : "prefill", wide_tile.rows, wide_tile.keys));
  }
  if (has_merge_kernel) names.emplace_back("merge");
  return absl::StrJoin(names, " + ");
}

}  // namespace quire
