#include "backend/cpu/attend.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "backend/cpu/cache_writer.h"
#include "backend/cpu/tensors.h"
#include "backend/host_selection.h"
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

// Lets a body read whole groups of keys.
void RepeatLastKey(KeyTile& tile) {
  for (auto* rows : {&tile.keys.first_head, &tile.values.first_head}) {
    std::fill(rows->begin() + tile.count, rows->end(), (*rows)[tile.count - 1]);
  }
}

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
    if (schedule_.spec().has_lists()) return RunListTask(task, thread);
    std::array<KeyTile, 2> tiles;
    const auto load = [&](int64_t first, KeyTile& tile) { LoadTile(task, first, thread, tile); };
    load(task.keys.begin, tiles.front());
    PrefetchFirstKeys(task, tiles.front());
    RowBlock block = StartBlock(task, cache_, schedule_.block_memory(thread));
    AttendToKeys(tiles, load, block, thread);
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
          Finish(work.sequence, query, head, mass, ValueScale(cache_, head), total.data());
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

  float ValueScale(const KvCache& cache, int64_t head) const {
    return ScaleOf(cache.value_scales, head / group_);
  }

  RowMask MaskOf(const SequenceWork& work, QueryRow row) const {
    // A list's tiles hold only the keys that its rows see.
    if (schedule_.spec().has_lists()) return {.end_key = std::numeric_limits<int32_t>::max()};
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

  RowBlock StartBlock(const Task& task, const KvCache& cache, std::byte* memory) const {
    RowBlock block(simd_, ShapeOf(config_), task.work->body, task.heads, task.rows, args_.soft_cap,
                   memory);
    for (int32_t head = 0; head < task.heads; ++head) LoadQueries(task, cache, head, block);
    return block;
  }

  void LoadQueries(const Task& task, const KvCache& cache, int32_t task_head,
                   RowBlock& block) const {
    const int64_t kv_head = task.first_head + task_head;
    const bool has_rope = args_.query_rope.data != nullptr;
    const int dim = has_rope ? config_.value_dim : config_.key_dim;
    const float scale = *args_.scale * ScaleOf(cache.key_scales, kv_head);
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

  // Makes a packed token key `index` of `tile`, as floats. Consecutive tiles lie side by side.
  void Unpack(TokenAddress address, int index, int thread, KeyTile& tile) const {
    const KvRow& format = format_.key;
    const auto [main, tail] = format.segments;
    const int64_t place = tile.first / kTileKeys % 2 * kTileKeys + index;
    float* row = schedule_.unpacked_tiles(thread) + place * config_.key_dim;
    tile.keys.first_head[index] = tile.values.first_head[index] = reinterpret_cast<std::byte*>(row);
    simd_.widen(ElementOf(main.type), address.key, main.elements, row);
    // Strides of bytes need not leave the tail aligned.
    std::array<uint16_t, kMaxDim> aligned;
    std::memcpy(aligned.data(), address.key + format.tail_offset(), tail.bytes());
    simd_.widen(ElementOf(tail.type), aligned.data(), tail.elements, row + main.elements);
    const int group = format.scales.group;
    for (int at = 0; at < format.groups(); ++at, row += group) {
      const float scale = format.scales.Load(address.scales, at);
      for (int d = 0; d < group; ++d) row[d] *= scale;
    }
  }

  // Takes the next kTileKeys of a list, or its rest.
  void GatherTile(SelectedKeys& list, const KvCache& cache, int64_t kv_head, int64_t first,
                  int thread, KeyTile& tile) const {
    const int64_t head_bytes = kv_head * format_.stride_bytes;
    tile.first = static_cast<int>(first);
    for (tile.count = 0; tile.count < kTileKeys; ++tile.count) {
      const TokenAddress address = list.Next();
      if (address.key == nullptr) break;
      if (format_.packed()) {
        Unpack(address, tile.count, thread, tile);
      } else {
        tile.keys.first_head[tile.count] = address.key + head_bytes * cache.keys.head_stride;
        tile.values.first_head[tile.count] = address.value + head_bytes * cache.values.head_stride;
      }
    }
    if (tile.count > 0) RepeatLastKey(tile);
  }

  RowBlock AttendToList(const Task& task, const AttentionConfig& config, const KvCache& cache,
                        const Selection& lists, std::byte* memory, int thread) const {
    SelectedKeys list(config, task.work->sequence, cache, lists, task.first_row / group_,
                      task.first_head);
    std::array<KeyTile, 2> tiles;
    const auto load = [&](int64_t first, KeyTile& tile) {
      GatherTile(list, cache, task.first_head, first, thread, tile);
    };
    load(0, tiles.front());
    RowBlock block = StartBlock(task, cache, memory);
    AttendToKeys(tiles, load, block, thread);
    return block;
  }

  // Each cache has its own FP8 scales, and so a block of its own.
  void RunListTask(const Task& task, int thread) const {
    const RowBlock block = AttendToList(task, config_, cache_, args_.selection,
                                        schedule_.block_memory(thread), thread);
    if (config_.selection.max_extra_entries == 0) return StoreResults(task, 0, block);
    const KvCache extra_cache = WithValues(config_, args_.extra.cache);
    const RowBlock extra =
        AttendToList(task, ExtraConfig(config_, args_.extra), extra_cache, args_.extra.selection,
                     schedule_.block_memory(thread, /*for_extra=*/true), thread);
    RowBuffer part;
    RowBuffer total;
    for (int32_t index = 0; index < task.rows; ++index) {
      const QueryRow row = RowOf(task, task.first_head, index);
      Mass mass;
      const auto add = [&](const RowBlock& rows, const KvCache& cache) {
        const Mass part_mass = rows.ReadRow(0, index, part.data());
        const float scale = ValueScale(cache, row.head);
        for (int d = 0; d < config_.value_dim; ++d) part[d] *= scale;
        Accumulate(part_mass, part.data(), config_.value_dim, mass, total.data());
      };
      add(block, cache_);
      add(extra, extra_cache);
      Finish(task.work->sequence, row.query, row.head, mass, 1, total.data());
    }
  }

  // Takes the task's keys from `first` up to the next multiple of kTileKeys, so that where tiles
  // end does not depend on how the batch was divided.
  void LoadTile(const Task& task, int64_t first, int thread, KeyTile& tile) const {
    const HostSequence& sequence = task.work->sequence;
    const int64_t end = std::min(task.keys.end, (first / kTileKeys + 1) * kTileKeys);
    tile.first = static_cast<int>(first);
    tile.count = static_cast<int>(end - first);
    if (tile.count == 0) return;
    const bool paged = config_.table_form != PageTableForm::kRagged;
    for (int64_t key = first; key < end;) {
      const TokenAddress run = sequence.Locate(cache_, key);
      if (format_.packed()) {
        Unpack(run, static_cast<int>(key++ - first), thread, tile);
        continue;
      }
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
    RepeatLastKey(tile);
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
  template <typename Load>
  void AttendToKeys(std::array<KeyTile, 2>& tiles, const Load& load, RowBlock& block,
                    int thread) const {
    KeyTile* tile = &tiles.front();
    KeyTile* next = &tiles.back();
    for (; tile->count > 0; std::swap(tile, next)) {
      if (thread == ThreadPool::kCaller ? interruption_.Poll() : interruption_.happened()) return;
      load(tile->first + tile->count, *next);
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
        Finish(task.work->sequence, query, head, mass, ValueScale(cache_, head), total.data());
      }
    }
  }

  // Adds the sink, once for all splits, and stores the row's output and LSE.
  void Finish(const HostSequence& sequence, int64_t query, int64_t head, Mass mass,
              float value_scale, float* total) const {
    const Mass of_keys = mass;
    if (args_.max_scores.data != nullptr) {
      args_.max_scores.data[sequence.RowOffset(args_.max_scores, query, head)] = mass.maximum;
    }
    if (args_.sinks != nullptr && args_.sinks[head] != Mass().maximum) {
      Accumulate({.maximum = args_.sinks[head], .sum = 1}, nullptr, config_.value_dim, mass, total);
    }
    const int64_t offset = sequence.RowOffset(args_.output, query, head);
    const DType type = OutputType(config_, args_);
    if (args_.output_scale != nullptr) value_scale /= *args_.output_scale;
    StoreOutput(simd_, mass, value_scale, config_.value_dim, total, ElementOf(type),
                Advance(args_.output.data, offset, type));
    if (args_.lse_omits_sinks) mass = of_keys;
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
