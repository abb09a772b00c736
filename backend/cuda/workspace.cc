#include "backend/cuda/workspace.h"

#include <algorithm>
#include <cstdint>

#include "backend/cuda/shape.h"
#include "kernels/cuda/planner/state.h"
#include "util/errors.h"

namespace quire {
namespace {

// Keeps every count of rows and pieces, and sums of a few of them, within 32 bits.
constexpr int64_t kMaxRows = int64_t{1} << 27;

class Carver {
 public:
  explicit Carver(void* base) : base_(static_cast<char*>(base)) {}

  template <typename T>
  void Take(T*& array, int64_t count) {
    constexpr size_t kCacheLine = 128;
    bytes_ = cuda::RoundUp(bytes_, kCacheLine);
    array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += count * sizeof(T);
  }

  size_t bytes() const { return bytes_; }

 private:
  char* base_;
  size_t bytes_ = 0;
};

}  // namespace

absl::StatusOr<WorkspaceLayout> LayOutWorkspace(const AttentionConfig& config,
                                                const BatchLimits& limits,
                                                const KernelSelection& selection, void* base) {
  const int64_t rows = int64_t{limits.max_tokens} * config.query_heads;
  const int64_t sequence_heads = int64_t{limits.max_sequences} * config.kv_heads;
  if (rows > kMaxRows || sequence_heads > kMaxRows) {
    return InvalidArgument(
        "max_tokens * query_heads is %d and max_sequences * kv_heads is %d; cuda takes at most %d "
        "of each, so split the batch",
        rows, sequence_heads, kMaxRows);
  }
  cuda::PlannerParams planner = {.shape = ShapeOf(config),
                                 .narrow = selection.narrow_model,
                                 .wide = selection.wide_model,
                                 .invariant = config.batch_invariant,
                                 .shares_prefixes = selection.shares_prefixes};
  const cuda::NarrowModel& narrow = planner.narrow;
  cuda::WideModel& wide = planner.wide;
  const auto uncut_pieces = [&](int tile_rows) { return (rows / tile_rows) + sequence_heads; };

  int64_t narrow_pieces = 0;
  int64_t sharing_sequences = 0;
  int64_t shared_queries = 0;
  if (narrow.spans > 0) {
    narrow_pieces =
        narrow.spans + (wide.blocks > 0 ? sequence_heads : uncut_pieces(narrow.tile_rows.value()));
    if (!config.batch_invariant) {
      planner.work.slot_rows = narrow.tile_rows.value() << narrow.max_head_shift;
    }
  }
  if (selection.shares_prefixes) {
    sharing_sequences = std::min(limits.max_sequences, cuda::kMaxSharingSequences);
    shared_queries = std::min<int64_t>(
        limits.max_tokens,
        sharing_sequences * (narrow.tile_rows.value() / planner.shape.group.value()));
  }
  const auto shared_rows = static_cast<int32_t>(shared_queries * config.query_heads);
  planner.first_member_row = 2 * narrow.spans * planner.work.slot_rows;
  if (wide.blocks > 0) {
    // Cuts are only made to fill the card, so there is room for two waves of them.
    const int64_t most_parts =
        config.batch_invariant ? 0 : limits.max_kv_len / wide.tile_keys.value() + 2;
    const int64_t cut_rows =
        std::min<int64_t>(2 * wide.blocks * wide.tile_rows.value(), rows * most_parts);
    wide.max_pieces =
        static_cast<int32_t>(uncut_pieces(wide.tile_rows.value()) + (4 * wide.blocks));
    wide.first_partial_row = planner.first_member_row + shared_rows;
    wide.partial_rows = static_cast<int32_t>(shared_rows + cut_rows);
  }
  const int64_t partial_rows = planner.first_member_row + shared_rows + wide.partial_rows;
  const int64_t merge_tasks =
      (narrow.spans << narrow.max_head_shift) + (sharing_sequences * config.kv_heads) +
      (wide.partial_rows / cuda::kMergeTaskRows) + std::min(wide.max_pieces, wide.partial_rows);

  Carver carver(base);
  cuda::Work& work = planner.work;
  carver.Take(work.counts, 1);
  carver.Take(work.queue, 1);
  carver.Take(work.arrivals, narrow.spans);
  carver.Take(work.narrow_pieces, narrow_pieces);
  carver.Take(work.wide_pieces, wide.max_pieces);
  carver.Take(work.merge_tasks, merge_tasks);
  if (!selection.fuses_append) carver.Take(work.sequences, limits.max_sequences);
  carver.Take(work.shared_queries, shared_queries);
  if (limits.max_sequences > cuda::kMaxSharedEntries) {
    carver.Take(planner.entries, limits.max_sequences);
  }
  carver.Take(work.partial_totals, partial_rows);
  carver.Take(work.partial_outputs, partial_rows * config.value_dim);
  return WorkspaceLayout{.bytes = carver.bytes(), .planner = planner};
}

}  // namespace quire
