#include "backend/cpu/attend.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/cache_writer.h"
#include "backend/cpu/tensors.h"
#include "backend/interruption.h"
#include "backend/kv_format.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/row_block.h"
#include "kernels/cpu/rows.h"

namespace quire::cpu {
namespace {

using RowBuffer = std::array<float, kMaxDim>;

// A partial result lies in another core's cache, and is this much slower to read than a stream.
constexpr int kRemoteReadCost = 8;

// The three phases of a layer. Calls within one phase may run at once.
class Layer {
 public:
  Layer(const Schedule& schedule, const AttendArgs& args, Interruption& interruption)
      : schedule_(schedule),
        config_(schedule.spec().config),
        format_(FormatOf(config_)),
        simd_(*schedule.spec().simd),
        group_(schedule.spec().group()),
        args_(args),
        cache_(WithValues(config_, args.cache)),
        interruption_(interruption) {}

  // Stores the new keys and values of these of the batch's queries.
  void Append(int64_t first_query, int64_t end_query) const {
    for (const SequenceWork& work : schedule_.sequences()) {
      const HostSequence& sequence = work.sequence;
      const int64_t first_key = sequence.first_new_key();
      const int64_t first = std::max({int64_t{0}, -first_key, first_query - work.queries_before});
      const int64_t end = std::min(sequence.q_len(), end_query - work.queries_before);
      if (first >= end) continue;
      const NewKv source = {
          .keys = OfSequence(args_.append.keys, config_.query_type, sequence),
          .values = OfSequence(args_.append.values, config_.query_type, sequence),
          .key_rope = OfSequence(args_.append.key_rope, config_.query_type, sequence)};
      for (int64_t query = first; query < end; ++query) {
        WriteToken(simd_, config_, cache_, source, query,
                   sequence.Locate(cache_, first_key + query));
      }
    }
  }

  void RunTask(const Task& task, int thread) const {
    if (interruption_.happened()) return;
    std::array<KeyTile, 2> tiles;
    LoadTile(task, task.keys.begin, tiles.front());
    PrefetchFirstKeys(task, tiles.front());
    RowBlock block(simd_, ShapeOf(config_), task.work->body, task.heads, task.rows, args_.soft_cap,
                   schedule_.block_memory(thread));
    for (int32_t head = 0; head < task.heads; ++head) LoadQueries(task, head, block);
    AttendToKeys(task, tiles, block, thread);
    for (int32_t head = 0; head < task.heads; ++head) StoreResults(task, head, block);
  }

  // Adds up the splits of these query heads, always in the same order.
  void MergeSplits(int64_t first_head, int64_t end_head) const {
    RowBuffer total;
    for (const SequenceWork& work : schedule_.sequences()) {
      if (work.splits == 1) continue;
      for (int64_t query = 0; query < work.sequence.q_len(); ++query) {
        for (int64_t head = first_head; head < end_head; ++head) {
          for (int32_t split = 0; split < work.splits; ++split) {
            PrefetchRow(schedule_.PartialOf(work, query, head, split).mass,
                        sizeof(Mass) + config_.value_dim * sizeof(float));
          }
          Mass mass;
          for (int32_t split = 0; split < work.splits; ++split) {
            const Partial part = schedule_.PartialOf(work, query, head, split);
            Accumulate(*part.mass, part.total, config_.value_dim, mass, total.data());
          }
          Finish(work.sequence, query, head, mass, total.data());
        }
      }
    }
  }

 private:
  struct QueryRow {
    int64_t query = 0;
    int64_t head = 0;
  };

  QueryRow RowOf(const Task& task, int64_t kv_head, int32_t row) const {
    const int64_t index = task.first_row + row;
    return {.query = index / group_, .head = kv_head * group_ + index % group_};
  }

  RowMask MaskOf(const SequenceWork& work, QueryRow row) const {
    const HostSequence& sequence = work.sequence;
    const KeyRange keys = sequence.VisibleKeys(row.query);
    RowMask mask = {.first_key = static_cast<int32_t>(keys.begin),
                    .end_key = static_cast<int32_t>(keys.end),
                    .hidden = sequence.HiddenDrafts(row.query),
                    .tree_base = static_cast<int32_t>(sequence.first_new_key()),
                    .position = sequence.QueryPosition(row.query)};
    if (args_.alibi_slopes != nullptr) {
      mask.slope = args_.alibi_slopes[work.index * args_.alibi_sequence_stride + row.head];
    }
    return mask;
  }

  void LoadQueries(const Task& task, int32_t task_head, RowBlock& block) const {
    const int64_t kv_head = task.first_head + task_head;
    const bool has_rope = args_.query_rope.data != nullptr;
    const int dim = has_rope ? config_.value_dim : config_.key_dim;
    const float scale = *args_.scale * ScaleOf(cache_.key_scales, kv_head);
    RowBuffer values;
    for (int32_t index = 0; index < task.rows; ++index) {
      const QueryRow row = RowOf(task, kv_head, index);
      const auto widen = [&](const InputRows& rows, int first, int end) {
        const int64_t offset = task.work->sequence.RowOffset(rows, row.query, row.head);
        simd_.widen(ElementOf(config_.query_type), Advance(rows.data, offset, config_.query_type),
                    end - first, values.data() + first);
      };
      widen(args_.query, 0, dim);
      if (has_rope) widen(args_.query_rope, dim, config_.key_dim);
      block.SetRow(task_head, index, values.data(), scale, MaskOf(*task.work, row));
    }
  }

  // Takes the task's keys from `first` up to the next multiple of kTileKeys, so that where tiles
  // end does not depend on how the batch was divided.
  void LoadTile(const Task& task, int64_t first, KeyTile& tile) const {
    const HostSequence& sequence = task.work->sequence;
    const int64_t end = std::min(task.keys.end, (first / kTileKeys + 1) * kTileKeys);
    tile.first = static_cast<int>(first);
    tile.count = static_cast<int>(end - first);
    if (tile.count == 0) return;
    const bool paged = config_.table_form != PageTableForm::kRagged;
    for (int64_t key = first; key < end;) {
      const TokenAddress run = sequence.Locate(cache_, key);
      const int64_t run_end =
          paged ? std::min(end, (key / config_.page_size + 1) * config_.page_size) : end;
      const auto point = [&](TileRows& rows, const CacheTensor& tensor, const std::byte* start) {
        rows.head_stride = tensor.head_stride * format_.stride_bytes;
        start += task.first_head * rows.head_stride;
        for (int64_t i = 0; i < run_end - key; ++i) {
          rows.first_head[key - first + i] = start + i * tensor.token_stride * format_.stride_bytes;
        }
      };
      point(tile.keys, cache_.keys, run.key);
      point(tile.values, cache_.values, run.value);
      key = run_end;
    }
    for (auto* rows : {&tile.keys.first_head, &tile.values.first_head}) {
      std::fill(rows->begin() + tile.count, rows->end(), (*rows)[tile.count - 1]);
    }
    for (int i = 0; args_.alibi_slopes != nullptr && i < tile.count; ++i) {
      tile.positions[i] = static_cast<int32_t>(sequence.KeyPosition(first + i));
    }
  }

  // They arrive while the queries are loaded. The bodies prefetch all that follows.
  void PrefetchFirstKeys(const Task& task, const KeyTile& tile) const {
    for (int key = 0; key < std::min(tile.count, kGroupKeys); ++key) {
      for (int32_t head = 0; head < task.heads; ++head) {
        PrefetchRow(tile.keys.first_head[key] + head * tile.keys.head_stride, format_.key.bytes());
      }
    }
  }

  // Pages are looked up one tile ahead, so that the bodies can prefetch across them.
  // REQUIRES: the first of `tiles` is loaded.
  void AttendToKeys(const Task& task, std::array<KeyTile, 2>& tiles, RowBlock& block,
                    int thread) const {
    KeyTile* tile = &tiles.front();
    KeyTile* next = &tiles.back();
    for (; tile->count > 0; std::swap(tile, next)) {
      if (thread == ThreadPool::kCaller ? interruption_.Poll() : interruption_.happened()) return;
      LoadTile(task, tile->first + tile->count, *next);
      block.Attend(*tile, next->count > 0 ? *next : *tile, schedule_.tile_scratch(thread));
    }
  }

  void StoreResults(const Task& task, int32_t task_head, const RowBlock& block) const {
    RowBuffer total;
    for (int32_t row = 0; row < task.rows; ++row) {
      const auto [query, head] = RowOf(task, task.first_head + task_head, row);
      if (task.work->splits > 1) {
        const Partial part = schedule_.PartialOf(*task.work, query, head, task.split);
        *part.mass = block.ReadRow(task_head, row, part.total);
      } else {
        const Mass mass = block.ReadRow(task_head, row, total.data());
        Finish(task.work->sequence, query, head, mass, total.data());
      }
    }
  }

  // Adds the sink, once for all splits, and stores the row's output and LSE.
  void Finish(const HostSequence& sequence, int64_t query, int64_t head, Mass mass,
              float* total) const {
    if (args_.sinks != nullptr && args_.sinks[head] != Mass().maximum) {
      Accumulate({.maximum = args_.sinks[head], .sum = 1}, nullptr, config_.value_dim, mass, total);
    }
    const int64_t offset = sequence.RowOffset(args_.output, query, head);
    StoreOutput(simd_, mass, ScaleOf(cache_.value_scales, head / group_), config_.value_dim, total,
                ElementOf(config_.query_type),
                Advance(args_.output.data, offset, config_.query_type));
    if (args_.lse.data != nullptr) {
      args_.lse.data[sequence.RowOffset(args_.lse, query, head)] =
          mass.empty() ? args_.empty_lse : mass.LogSumExp();
    }
  }

  const Schedule& schedule_;
  const AttentionConfig& config_;
  KvFormat format_;
  const Simd& simd_;
  int32_t group_;
  const AttendArgs& args_;
  KvCache cache_;
  Interruption& interruption_;
};

}  // namespace

absl::Status Attend(const Schedule& schedule, const AttendArgs& args, ThreadPool& pool) {
  Interruption interruption;
  const Layer layer(schedule, args, interruption);
  const AttentionConfig& config = schedule.spec().config;
  if (args.append.keys.data != nullptr) {
    pool.RunRanges(schedule.num_queries(), int64_t{config.kv_heads} * config.key_dim,
                   [&](int64_t first, int64_t end) { layer.Append(first, end); });
  }
  pool.Run(
      schedule.num_tasks(),
      [&](int64_t index, int thread) { layer.RunTask(schedule.TaskAt(index), thread); },
      [&] { interruption.Poll(); });
  if (schedule.num_partials() > 0 && !interruption.happened()) {
    const int64_t head_elements = schedule.num_partials() / config.query_heads * config.value_dim;
    pool.RunRanges(config.query_heads, kRemoteReadCost * head_elements,
                   [&](int64_t first, int64_t end) { layer.MergeSplits(first, end); });
  }
  return interruption.status();
}

}  // namespace quire::cpu
