#include "backend/cpu/attend.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/cache_writer.h"
#include "backend/cpu/tensors.h"
#include "kernels/cpu/row_block.h"
#include "kernels/cpu/rows.h"

namespace quire::cpu {
namespace {

using RowBuffer = std::array<float, kMaxDim>;

// The three phases of a layer. Calls within one phase may run at once.
class Layer {
 public:
  Layer(const Schedule& schedule, const AttendArgs& args)
      : schedule_(schedule),
        config_(schedule.spec().config),
        simd_(*schedule.spec().simd),
        group_(schedule.spec().group()),
        args_(args),
        cache_(WithValues(config_, args.cache)) {}

  // Stores the new keys and values of these of the batch's queries.
  void Append(int64_t first_query, int64_t end_query) const {
    for (const SequenceWork& work : schedule_.sequences()) {
      const HostSequence& sequence = work.sequence;
      const int64_t first_key = sequence.kv_len() - sequence.q_len();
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
    const HeadShape shape = ShapeOf(config_);
    const size_t block_bytes = RowBlock::Bytes(shape, task.work->body, task.rows);
    std::array<RowBlock, kMaxTaskHeads> blocks;
    for (int32_t h = 0; h < task.heads; ++h) {
      blocks[h] = RowBlock(simd_, shape, task.work->body, task.rows, args_.soft_cap,
                           schedule_.block_memory(thread) + h * block_bytes);
      LoadQueries(task, task.first_head + h, blocks[h]);
    }
    AttendToKeys(task, blocks, schedule_.tile_scratch(thread));
    for (int32_t h = 0; h < task.heads; ++h) StoreResults(task, task.first_head + h, blocks[h]);
  }

  // Adds up the splits of these query heads, always in the same order.
  void MergeSplits(int64_t first_head, int64_t end_head) const {
    RowBuffer total;
    for (const SequenceWork& work : schedule_.sequences()) {
      if (work.splits == 1) continue;
      for (int64_t query = 0; query < work.sequence.q_len(); ++query) {
        for (int64_t head = first_head; head < end_head; ++head) {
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
                    .position = sequence.QueryPosition(row.query)};
    if (const Rows<const uint64_t> tree = {.data = schedule_.batch().tree_mask, .token_stride = 1};
        tree.data != nullptr) {
      mask.hidden = ~tree.data[sequence.RowOffset(tree, row.query, 0)];
      mask.tree_base = static_cast<int32_t>(sequence.kv_len() - sequence.q_len());
    }
    if (args_.alibi_slopes != nullptr) {
      mask.slope = args_.alibi_slopes[work.index * args_.alibi_sequence_stride + row.head];
    }
    return mask;
  }

  void LoadQueries(const Task& task, int64_t kv_head, RowBlock& block) const {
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
      block.SetRow(index, values.data(), scale, MaskOf(*task.work, row));
    }
  }

  // Takes the first of `keys`, up to the next multiple of kTileKeys, so that where tiles end does
  // not depend on how the batch was divided.
  void LoadTile(const HostSequence& sequence, KeyRange keys, KeyTile& tile) const {
    const int64_t end = std::min(keys.end, (keys.begin / kTileKeys + 1) * kTileKeys);
    tile.first = static_cast<int>(keys.begin);
    tile.count = static_cast<int>(end - keys.begin);
    if (tile.count == 0) return;
    const bool paged = config_.table_form != PageTableForm::kRagged;
    for (int64_t key = keys.begin; key < end;) {
      const TokenAddress run = sequence.Locate(cache_, key);
      const int64_t run_end =
          paged ? std::min(end, (key / config_.page_size + 1) * config_.page_size) : end;
      for (int64_t i = 0; key < run_end; ++i, ++key) {
        tile.keys[key - keys.begin] =
            Advance(run.key, i * cache_.keys.token_stride, config_.kv_type);
        tile.values[key - keys.begin] =
            Advance(run.value, i * cache_.values.token_stride, config_.kv_type);
      }
    }
    std::fill(tile.keys.begin() + tile.count, tile.keys.end(), tile.keys[tile.count - 1]);
    std::fill(tile.values.begin() + tile.count, tile.values.end(), tile.values[tile.count - 1]);
    for (int i = 0; args_.alibi_slopes != nullptr && i < tile.count; ++i) {
      tile.positions[i] = static_cast<int32_t>(sequence.KeyPosition(keys.begin + i));
    }
  }

  HeadTile HeadOf(const KeyTile& tile, int64_t head) const {
    const int64_t bytes = SizeOf(config_.kv_type);
    return {.tile = &tile,
            .key_offset = head * cache_.keys.head_stride * bytes,
            .value_offset = head * cache_.values.head_stride * bytes};
  }

  // Pages are looked up one tile ahead, so that the bodies can prefetch across them.
  void AttendToKeys(const Task& task, std::array<RowBlock, kMaxTaskHeads>& blocks,
                    float* scratch) const {
    const HostSequence& sequence = task.work->sequence;
    std::array<KeyTile, 2> tiles;
    KeyTile* tile = &tiles.front();
    KeyTile* following = &tiles.back();
    LoadTile(sequence, task.keys, *tile);
    for (; tile->count > 0; std::swap(tile, following)) {
      const KeyRange rest = {.begin = tile->first + tile->count, .end = task.keys.end};
      LoadTile(sequence, rest, *following);
      for (int32_t h = 0; h < task.heads; ++h) {
        const HeadTile current = HeadOf(*tile, task.first_head + h);
        HeadTile next = current;
        if (h + 1 < task.heads) {
          next = HeadOf(*tile, task.first_head + h + 1);
        } else if (following->count > 0) {
          next = HeadOf(*following, task.first_head);
        }
        blocks[h].Attend(current, next, scratch);
      }
    }
  }

  void StoreResults(const Task& task, int32_t kv_head, const RowBlock& block) const {
    RowBuffer total;
    for (int32_t row = 0; row < task.rows; ++row) {
      const auto [query, head] = RowOf(task, kv_head, row);
      if (task.work->splits > 1) {
        const Partial part = schedule_.PartialOf(*task.work, query, head, task.split);
        *part.mass = block.ReadRow(row, part.total);
      } else {
        const Mass mass = block.ReadRow(row, total.data());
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
  const Simd& simd_;
  int32_t group_;
  const AttendArgs& args_;
  KvCache cache_;
};

}  // namespace

void Attend(const Schedule& schedule, const AttendArgs& args, ThreadPool& pool) {
  const Layer layer(schedule, args);
  const AttentionConfig& config = schedule.spec().config;
  if (args.append.keys.data != nullptr) {
    pool.RunRanges(schedule.num_queries(), int64_t{config.kv_heads} * config.key_dim,
                   [&](int64_t first, int64_t end) { layer.Append(first, end); });
  }
  pool.Run(schedule.num_tasks(),
           [&](int64_t index, int thread) { layer.RunTask(schedule.TaskAt(index), thread); });
  if (schedule.num_partials() > 0) {
    pool.RunRanges(config.query_heads,
                   schedule.num_partials() / config.query_heads * config.value_dim,
                   [&](int64_t first, int64_t end) { layer.MergeSplits(first, end); });
  }
}

}  // namespace quire::cpu
