#include "backend/cuda/selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backend/cuda/shape.h"
#include "kernels/cuda/catalog.h"
#include "kernels/cuda/planner/block.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// A narrow kernel's step of plain reading.
constexpr float kTicksPerStep = 4;
// With so few rows on a KV head, and so few sequences, the narrow kernel takes all that it can:
// what the wide one would gain is less than its launch and its larger parts would cost.
constexpr int kFewRows = 256;
constexpr int kFewSequences = 32;
constexpr int kFewRowsInAll = 1024;  // On all KV heads, if it is to read their keys twice.
// With fewer, a shared prefix saves less than looking for it costs.
constexpr int kMinSharingSequences = 4;

cuda::WideModel WideModelOf(const cuda::Shape& shape, const cuda::Tile& tile,
                            const cuda::Gpu& gpu) {
  const int step_flops = 2 * tile.rows * tile.keys * (tile.key_dim + tile.value_dim);
  const int key_bytes = 2 * (tile.key_dim + (shape.latent ? 0 : tile.value_dim));
  const auto part_bytes = static_cast<float>(tile.rows * tile.value_dim) * sizeof(float);
  const int per_sm = BlocksPerSm(tile, gpu);
  return {.blocks = gpu.sms * per_sm,
          .tile_rows = cuda::Divisor(tile.rows),
          .tile_keys = cuda::Divisor(tile.keys),
          .cached_keys = gpu.cached_bytes / key_bytes,
          .step_time = static_cast<float>(step_flops * per_sm) / gpu.rates.flops,
          .piece_time =
              1.5F + (static_cast<float>(2 * tile.rows * tile.key_dim) / gpu.rates.read_bytes),
          .part_time = part_bytes / gpu.rates.written_bytes};
}

cuda::NarrowModel NarrowModelOf(const cuda::Shape& shape, const cuda::Tile& tile, int span_blocks,
                                const cuda::Gpu& gpu) {
  // Of a card's SMs, those that can draw all its memory's bandwidth.
  constexpr float kSaturating = 0.62F;
  const unsigned readers = tile.readers;
  const auto blocks = static_cast<float>(span_blocks);
  const auto step_bytes = static_cast<float>(readers * tile.keys * HeadBytes(shape));
  const auto mergers = static_cast<float>(tile.merging == cuda::Merging::kByLast ? 1 : gpu.sms);
  cuda::NarrowModel model = {
      .spans = gpu.ClustersOf(span_blocks),
      .tile_rows = tile.rows,
      .best_rows = tile.best_rows,
      .warp_rows = tile.warp_rows,
      .tile_keys = cuda::Divisor(tile.keys),
      .reader_shift = std::countr_zero(readers),
      .max_head_shift = std::countr_zero(shape.kv_heads | readers),
      .merges = tile.merging != cuda::Merging::kByTasks,
      .span_blocks = span_blocks,
      .uncut_steps = tile.uncut_steps * span_blocks,
      .saturating_spans = kSaturating * tile.step_costs[0] * static_cast<float>(gpu.sms) / blocks,
      .tick_time = step_bytes / gpu.rates.read_bytes / kTicksPerStep,
      .merge_ticks = kTicksPerStep * static_cast<float>(shape.value_dim) * sizeof(float) /
                     step_bytes / mergers};
  for (int team = 0; team < cuda::kTeamSizes; ++team) {
    model.step_ticks[team] =
        static_cast<int32_t>(std::lround(kTicksPerStep * tile.step_costs[team]));
  }
  constexpr float kPieceTime = 1.5F;
  model.piece_ticks = static_cast<int32_t>(std::lround(kPieceTime * blocks / model.tick_time));
  return model;
}

// Short segments let a batch-invariant plan use the whole card. Long ones keep the error of adding
// within what fp16 allows; bf16 allows eight times as much.
cuda::Segments SegmentsOf(const AttentionConfig& config) {
  constexpr int kShortShift = 4;
  if (config.batch_invariant) return {kShortShift};
  return {config.query_type == DType::kFloat16 ? cuda::Segments::kLongestShift : 0};
}

// Which of the two kernels a plan launches.
struct Roles {
  bool narrow = false;
  bool wide = false;
  bool shares_prefixes = false;
};

bool IsSmall(const AttentionConfig& config, const BatchLimits& limits) {
  return limits.max_sequences <= kFewSequences &&
         int64_t{limits.max_tokens} * (config.query_heads / config.kv_heads) <= kFewRows;
}

// A sequence with more rows than this on a KV head is wide.
int MostNarrowRows(const AttentionConfig& config, const BatchLimits& limits,
                   const cuda::Tile& narrow, const ChosenKernel& wide) {
  if (config.batch_invariant) return narrow.rows;
  const bool has_wgmma = wide && (wide.spec->needs & cuda::kWgmma) != 0;
  const int rows = has_wgmma ? narrow.best_rows : narrow.rows;
  const bool has_few =
      IsSmall(config, limits) && int64_t{limits.max_tokens} * config.query_heads <= kFewRowsInAll;
  return has_few ? std::max(rows, narrow.best_rows_of_few) : rows;
}

Roles RolesOf(const AttentionConfig& config, const BatchLimits& limits, int narrow_rows,
              bool can_be_wide) {
  // A token's bits would differ between the two, and an engine chooses where prompts are chunked.
  if (config.batch_invariant) return {.narrow = !can_be_wide, .wide = can_be_wide};

  const int group = config.query_heads / config.kv_heads;
  const int64_t most_rows = int64_t{limits.max_query_len} * group;
  const bool has_wide_sequences = can_be_wide && most_rows > narrow_rows;
  Roles roles;
  // A lone sequence goes one way whatever its length, which saves a launch.
  roles.narrow = !has_wide_sequences || (group <= narrow_rows && limits.max_sequences > 1);
  roles.shares_prefixes = roles.narrow && group <= narrow_rows &&
                          config.table_form != PageTableForm::kRagged &&
                          limits.max_sequences >= (has_wide_sequences ? 2 : kMinSharingSequences);
  const bool has_large_groups = roles.shares_prefixes && !IsSmall(config, limits);
  roles.wide = has_wide_sequences || (can_be_wide && has_large_groups);
  return roles;
}

}  // namespace

ChosenKernel FirstThatFits(cuda::Role role, const cuda::Shape& shape, const cuda::Gpu& gpu) {
  for (const cuda::KernelSpec* spec : cuda::kCatalog) {
    if (spec->role != role || !gpu.Has(spec->needs) || !spec->Takes(shape)) continue;
    const cuda::Tile tile = spec->tile(shape, gpu);
    if (tile.shared_bytes <= gpu.shared_bytes) return {spec, tile};
  }
  return {};
}

absl::StatusOr<ChosenKernel> MainKernel(const AttentionConfig& config, const cuda::Gpu& gpu) {
  if (const ChosenKernel kernel = FirstThatFits(RoleOf(config), ShapeOf(config), gpu))
    return kernel;
  return Unimplemented(
      "no kernel for key_dim %d and value_dim %d fits %d bytes of shared memory per block; raise "
      "max_shared_bytes, or use another device",
      config.key_dim, config.value_dim, gpu.shared_bytes);
}

int BlocksPerSm(const cuda::Tile& tile, const cuda::Gpu& gpu) {
  constexpr int kReservedBytes = 1024;  // Of shared memory, for each block.
  return std::min(tile.most_blocks,
                  (gpu.shared_bytes + kReservedBytes) / (tile.shared_bytes + kReservedBytes));
}

// A cluster merges through its shared memory, which is three times as quick as through L2. So the
// aim is a cluster for each piece, as large as that allows.
int SpanBlocks(const cuda::Shape& shape, const BatchLimits& limits, const cuda::Tile& tile,
               const cuda::Gpu& gpu) {
  if (tile.merging != cuda::Merging::kTogether || !gpu.Has(cuda::kClusters)) return 1;
  const int64_t rows =
      std::min<int64_t>(int64_t{limits.max_query_len} * shape.group.value(), tile.best_rows);
  const int64_t pieces =
      cuda::CeilDiv<int64_t>(rows, tile.rows) * limits.max_sequences * shape.kv_heads;
  // Larger ones start later, and leave more SMs out.
  constexpr int kMostBlocks = 4;
  int blocks = kMostBlocks;
  while (blocks > 1 && gpu.ClustersOf(blocks) < pieces) blocks /= 2;
  return blocks;
}

absl::StatusOr<KernelSelection> SelectKernels(const AttentionConfig& config,
                                              const BatchLimits& limits, const cuda::Gpu& gpu) {
  const cuda::Shape shape = ShapeOf(config);
  QUIRE_ASSIGN_OR_RETURN(ChosenKernel narrow, MainKernel(config, gpu));
  const ChosenKernel wide = FirstThatFits(cuda::Role::kWide, shape, gpu);
  // Teams add a row's keys in another order.
  if (config.batch_invariant) narrow.tile.rows = narrow.tile.warp_rows;
  narrow.tile.best_rows = MostNarrowRows(config, limits, narrow.tile, wide);

  const Roles roles = RolesOf(config, limits, narrow.tile.best_rows, bool{wide});
  KernelSelection selection = {
      .shares_prefixes = roles.shares_prefixes,
      .planner_shared_bytes = gpu.shared_bytes - cuda::kPlannerStaticBytes};
  if (roles.narrow) {
    selection.narrow = narrow;
    selection.narrow_blocks = gpu.sms;
    selection.narrow_model =
        NarrowModelOf(shape, narrow.tile, SpanBlocks(shape, limits, narrow.tile, gpu), gpu);
    const int64_t queries = roles.shares_prefixes ? narrow.tile.rows : limits.max_query_len;
    selection.narrow_can_be_plain = std::min<int64_t>(queries * shape.group.value(),
                                                      narrow.tile.rows) <= narrow.tile.plain_rows;
  }
  if (roles.wide) {
    selection.wide = wide;
    selection.wide_model = WideModelOf(shape, wide.tile, gpu);
    selection.segments = SegmentsOf(config);
  }
  // Large parts need a kernel whose blocks are waiting when they arrive.
  selection.has_merge_kernel =
      !roles.wide && !selection.narrow_model.merges && !config.batch_invariant;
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
