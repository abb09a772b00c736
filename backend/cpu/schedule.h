// Divides a batch into tasks, and a plan's workspace into the memory that they use.
//
// A sequence has q_len * group rows on each KV head, ordered by query and then by query head. A
// task takes a block of those rows, on a run of KV heads, over one split of the keys. With a
// selection it takes rows of one query on one KV head, over their whole list.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/host_batch.h"
#include "kernels/cpu/row_block.h"
#include "kernels/cpu/simd.h"
#include "quire/types.h"

namespace quire::cpu {

// Everything that is fixed when a plan is prepared.
struct PlanSpec {
  const Simd* simd = nullptr;
  AttentionConfig config;
  BatchLimits limits;
  int threads = 1;
  int kv_splits = 0;  // As in BackendOptions.

  int32_t group() const { return config.query_heads / config.kv_heads; }
  bool has_lists() const { return config.selection.max_entries > 0; }
};

struct SequenceWork {
  HostSequence sequence;
  int32_t index = 0;
  int64_t queries_before = 0;  // In earlier sequences.
  Body body = Body::kDecode;
  int32_t block_rows = 0;
  int32_t task_heads = 0;
  int32_t splits = 1;
  int64_t first_task = 0;
  int64_t first_partial = 0;
};

struct Task {
  const SequenceWork* work = nullptr;
  int32_t first_head = 0;
  int32_t heads = 0;
  int64_t first_row = 0;
  int32_t rows = 0;
  int32_t split = 0;
  KeyRange keys;
};

// One row's result over one split.
struct Partial {
  Mass* mass = nullptr;
  float* total = nullptr;
};

class Schedule {
 public:
  static size_t WorkspaceBytes(const PlanSpec& spec);

  // REQUIRES: `workspace` holds WorkspaceBytes(spec).
  Schedule(const PlanSpec& spec, void* workspace);

  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;

  // REQUIRES: `batch` has passed ValidateBatch.
  void Divide(const Batch& batch);

  const PlanSpec& spec() const { return spec_; }
  std::span<const SequenceWork> sequences() const { return sequences_; }
  int64_t num_queries() const { return num_queries_; }
  int64_t num_tasks() const { return num_tasks_; }
  int64_t num_partials() const { return partials_used_; }

  Task TaskAt(int64_t index) const;
  // REQUIRES: work.splits > 1.
  Partial PartialOf(const SequenceWork& work, int64_t query, int64_t query_head,
                    int32_t split) const;

  // Each thread's memory for the RowBlocks of a task, and for the tile that it is working on.
  std::byte* block_memory(int thread, bool for_extra = false) const;
  float* tile_scratch(int thread) const;
  // With a packed format, room for the keys of two tiles as floats.
  float* unpacked_tiles(int thread) const;

 private:
  // Offsets and sizes, in bytes.
  struct Layout {
    explicit Layout(const PlanSpec& spec);

    size_t tile_bytes = 0;
    size_t block_bytes = 0;
    size_t unpacked = 0;
    size_t thread_bytes = 0;
    size_t partial_bytes = 0;
    int64_t max_partials = 0;
    size_t sequences = 0;
    size_t partials = 0;
    size_t end = 0;
  };

  double Cost(const HostSequence& sequence) const;
  int32_t ChooseSplits(const HostSequence& sequence, int64_t pieces) const;
  void Cut(SequenceWork& work, int64_t pieces);

  PlanSpec spec_;
  Layout layout_;
  std::byte* memory_;
  Batch batch_;
  std::span<SequenceWork> sequences_;
  int64_t num_queries_ = 0;
  int64_t num_tasks_ = 0;
  int64_t partials_used_ = 0;
};

}  // namespace quire::cpu
