#include "kv_cache/page_store.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <iterator>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/memory/memory.h"
#include "kv_cache/cache_options.h"
#include "kv_cache/hashes.h"
#include "kv_cache/step_ranges.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Enough for the table entries of a 128K-token prefix hit at page size 16, with their indices.
constexpr size_t kMinStagingValues = 16384;

// Three values for each sequence, and two a token for a tree mask and for each group's key ranges.
size_t MostBatchValues(const CacheOptions& options) {
  const auto sequences = static_cast<size_t>(options.max_sequences);
  const size_t drafts = std::min<size_t>(options.max_step_tokens, sequences * kMaxTreeTokens);
  const size_t ranged = std::ranges::count_if(options.groups, MayHaveRanges);
  return 3 * sequences + 1 + 2 * (drafts + ranged * options.max_step_tokens);
}

int32_t* Int32s(const Buffer& buffer) { return reinterpret_cast<int32_t*>(buffer.get()); }

// Backends choose kernels from the limits, so they are as tight as the batch. The KV limit is
// rounded up so that one plan serves a long run of decode steps.
BatchLimits LimitsOf(const StepBatch& batch, int32_t max_sequence_length) {
  BatchLimits limits = {.max_sequences = static_cast<int32_t>(batch.rows.size()),
                        .max_tokens = batch.q_offsets.back()};
  for (size_t index = 0; index < batch.rows.size(); ++index) {
    limits.max_query_len =
        std::max(limits.max_query_len, batch.q_offsets[index + 1] - batch.q_offsets[index]);
  }
  const auto longest = static_cast<uint32_t>(std::ranges::max(batch.kv_lens));
  limits.max_kv_len =
      static_cast<int32_t>(std::min<uint32_t>(std::bit_ceil(longest), max_sequence_length));
  return limits;
}

}  // namespace

PageStore::PageStore(AttentionBackend& backend, const CacheOptions& options, PageMemory memory,
                     StagingRing staging)
    : backend_(backend),
      device_(backend.device()),
      options_(options),
      table_width_(TableWidth(options)),
      memory_(std::move(memory)),
      staging_(std::move(staging)),
      groups_(options.groups.size()) {}

// A device that cannot synchronise has failed, and runs nothing that could use the memory.
PageStore::~PageStore() { device_.Synchronize(stream_).IgnoreError(); }

absl::StatusOr<std::unique_ptr<PageStore>> PageStore::Create(AttentionBackend& backend,
                                                             const CacheOptions& options) {
  for (const LayerGroup& group : options.groups) {
    QUIRE_RETURN_IF_ERROR(backend.Supports(group.config));
    if (MayHaveRanges(group) && !backend.Features().contains(Feature::kKeyRanges)) {
      return Unimplemented(
          "%s needs key_ranges, which the backend %s does not compute; use another",
          group.chunk > 0 ? "chunk" : "sees_spans", std::string(backend.name()));
    }
  }
  Device& device = backend.device();
  QUIRE_ASSIGN_OR_RETURN(
      StagingRing staging,
      StagingRing::Create(device, std::max(kMinStagingValues, MostBatchValues(options))));
  QUIRE_ASSIGN_OR_RETURN(PageMemory memory, PageMemory::Create(device, options));
  auto store =
      absl::WrapUnique(new PageStore(backend, options, std::move(memory), std::move(staging)));
  QUIRE_ASSIGN_OR_RETURN(store->copier_, PageCopier::Create(device, store->memory_));
  const auto num_groups = static_cast<int32_t>(options.groups.size());
  QUIRE_ASSIGN_OR_RETURN(store->handover_, device.CreateEvent());
  QUIRE_ASSIGN_OR_RETURN(store->tables_,
                         device.Allocate(store->TableOffset(num_groups, 0) * sizeof(int32_t)));
  QUIRE_ASSIGN_OR_RETURN(store->arrays_,
                         device.Allocate(MostBatchValues(options) * sizeof(int32_t)));
  // Taken now, so that a lack of memory shows at start-up and not under load.
  const BatchLimits largest = {
      .max_sequences = std::min(options.max_sequences, options.max_step_tokens),
      .max_tokens = options.max_step_tokens,
      .max_query_len = std::min(options.max_step_tokens, options.max_sequence_length),
      .max_kv_len = options.max_sequence_length};
  for (int32_t group = 0; group < num_groups; ++group) {
    QUIRE_RETURN_IF_ERROR(store->ReserveWorkspace(group, largest));
  }
  return store;
}

absl::Status PageStore::ReserveWorkspace(int32_t group, const BatchLimits& limits) {
  Group& state = groups_[group];
  QUIRE_ASSIGN_OR_RETURN(size_t bytes,
                         backend_.WorkspaceBytes(options_.groups[group].config, limits));
  if (bytes <= state.workspace_bytes) return absl::OkStatus();
  // A small batch can need more than the largest, because it is split further.
  bytes = std::max(bytes, 2 * state.workspace_bytes);
  QUIRE_ASSIGN_OR_RETURN(Buffer larger, device_.Allocate(bytes));
  QUIRE_RETURN_IF_ERROR(device_.Synchronize(stream_));
  state.workspace = std::move(larger);
  state.workspace_bytes = bytes;
  return absl::OkStatus();
}

int32_t PageStore::TableOffset(int32_t group, int32_t row) const {
  return (group * options_.max_sequences + row) * table_width_;
}

absl::Status PageStore::OrderAfterEarlierWork(Stream stream) {
  if (stream.handle == stream_.handle) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(handover_->Record(stream_));
  QUIRE_RETURN_IF_ERROR(handover_->Block(stream));
  stream_ = stream;
  return absl::OkStatus();
}

absl::Status PageStore::Upload(absl::Span<const absl::Span<const std::byte>> arrays) {
  scheduled_ = {};
  return staging_.Use(stream_, [&](absl::Span<int32_t> slot) {
    auto* const begin = reinterpret_cast<std::byte*>(slot.data());
    std::byte* end = begin;
    for (const absl::Span<const std::byte> array : arrays) end = std::ranges::copy(array, end).out;
    return device_.Copy(arrays_.get(), begin, end - begin, stream_);
  });
}

absl::Status PageStore::UpdateTables(absl::Span<const TableRun> runs) {
  size_t sent = 0;  // Entries of the first of `runs`.
  while (!runs.empty()) {
    QUIRE_RETURN_IF_ERROR(staging_.Use(stream_, [&](absl::Span<int32_t> slot) {
      const auto capacity = static_cast<int32_t>(slot.size() / 2);
      int32_t* indices = slot.data();
      int32_t* values = indices + capacity;
      int32_t count = 0;
      for (; count < capacity && !runs.empty(); ++count) {
        const TableRun& run = runs.front();
        indices[count] = TableOffset(run.group, run.row) + run.column + static_cast<int32_t>(sent);
        values[count] = run.pages[sent];
        if (++sent == run.pages.size()) {
          runs.remove_prefix(1);
          sent = 0;
        }
      }
      return device_.Scatter(Int32s(tables_), indices, values, count, stream_);
    }));
  }
  return absl::OkStatus();
}

absl::Status PageStore::CopyPages(int32_t group, int32_t page_size,
                                  absl::Span<const int32_t> sources,
                                  absl::Span<const int32_t> destinations) {
  QUIRE_RETURN_IF_ERROR(Upload({AsBytes(sources), AsBytes(destinations)}));
  const auto count = static_cast<int32_t>(sources.size());
  CopyPagesArgs args = {.config = options_.groups[group].config,
                        .sources = Int32s(arrays_),
                        .destinations = Int32s(arrays_) + count,
                        .count = count};
  args.config.page_size = page_size;
  for (const int32_t layer : memory_.LayersOf(group)) {
    args.cache = memory_.View(layer, page_size);
    QUIRE_RETURN_IF_ERROR(backend_.CopyPages(args, stream_));
  }
  return absl::OkStatus();
}

absl::Status PageStore::CopyOnWrite(absl::Span<const PageCopy> copies, int32_t group) {
  std::vector<PageId> sources;
  std::vector<PageId> destinations;
  for (const PageCopy& copy : copies) {
    if (copy.group != group) continue;
    sources.push_back(copy.source);
    destinations.push_back(copy.destination);
  }
  if (sources.empty()) return absl::OkStatus();
  return CopyPages(group, options_.groups[group].config.page_size, sources, destinations);
}

absl::Status PageStore::MoveSlots(std::vector<SlotMove> moves) {
  const auto turn = [](const SlotMove& move) { return std::pair(move.round, move.group); };
  std::ranges::sort(moves, {}, turn);
  std::vector<int32_t> sources;
  std::vector<int32_t> destinations;
  for (auto move = moves.begin(); move != moves.end(); ++move) {
    sources.push_back(move->source);
    destinations.push_back(move->destination);
    const bool more_fit = sources.size() < MostBatchValues(options_) / 2;
    if (more_fit && move + 1 != moves.end() && turn(move[1]) == turn(*move)) continue;
    QUIRE_RETURN_IF_ERROR(CopyPages(move->group, /*page_size=*/1, sources, destinations));
    sources.clear();
    destinations.clear();
  }
  return absl::OkStatus();
}

absl::Status PageStore::Run(Chores chores) {
  if (failed_chore_.ok()) failed_chore_ = MoveSlots(std::move(chores.moves));
  if (failed_chore_.ok() && options_.host_bytes > 0) {
    failed_chore_ = copier_->Submit(std::move(chores.tier), stream_);
  }
  return failed_chore_;
}

absl::Status PageStore::Schedule(StepId step, const StepBatch& batch) {
  // The mask comes first, where its words are aligned.
  absl::InlinedVector<absl::Span<const std::byte>, 8> arrays = {
      AsBytes(batch.tree_mask), AsBytes(batch.kv_lens), AsBytes(batch.rows),
      AsBytes(batch.q_offsets)};
  for (const std::vector<int32_t>& ranges : batch.key_ranges) arrays.push_back(AsBytes(ranges));
  QUIRE_RETURN_IF_ERROR(Upload(arrays));
  const BatchLimits limits = LimitsOf(batch, options_.max_sequence_length);
  const auto* tree_mask =
      batch.tree_mask.empty() ? nullptr : reinterpret_cast<const uint64_t*>(arrays_.get());
  const int32_t* kv_lens = Int32s(arrays_) + 2 * batch.tree_mask.size();
  const int32_t* rows = kv_lens + limits.max_sequences;
  const int32_t* q_offsets = rows + limits.max_sequences;
  const int32_t* next_ranges = q_offsets + batch.q_offsets.size();
  for (int32_t group = 0; group < std::ssize(groups_); ++group) {
    Group& state = groups_[group];
    if (state.plan == nullptr || state.limits != limits) {
      state.plan = nullptr;
      QUIRE_RETURN_IF_ERROR(ReserveWorkspace(group, limits));
      QUIRE_ASSIGN_OR_RETURN(
          state.plan, backend_.Prepare(options_.groups[group].config, limits,
                                       {state.workspace.get(), state.workspace_bytes}, stream_));
      state.limits = limits;
    }
    const PageTable table = {.entries = Int32s(tables_) + TableOffset(group, 0),
                             .row_stride = table_width_,
                             .width = table_width_,
                             .rows = rows,
                             .num_rows = options_.max_sequences};
    KeyRanges ranges;
    if (!batch.key_ranges.empty() && !batch.key_ranges[group].empty()) {
      ranges = {.first = next_ranges, .last = next_ranges + limits.max_tokens};
      next_ranges += batch.key_ranges[group].size();
    }
    QUIRE_RETURN_IF_ERROR(state.plan->Schedule({.num_sequences = limits.max_sequences,
                                                .num_tokens = limits.max_tokens,
                                                .q_offsets = q_offsets,
                                                .kv_lens = kv_lens,
                                                .pages = table,
                                                .tree_mask = tree_mask,
                                                .key_ranges = ranges},
                                               stream_));
  }
  scheduled_ = step;
  return absl::OkStatus();
}

absl::Status PageStore::Begin(const Reservation& reservation, Stream stream) {
  QUIRE_RETURN_IF_ERROR(OrderAfterEarlierWork(stream));
  QUIRE_RETURN_IF_ERROR(copier_->SendLayer(memory_.FirstLayerFrom(0)));
  QUIRE_RETURN_IF_ERROR(UpdateTables(reservation.table_runs));
  if (reservation.awaits_loads && !reservation.copies.empty()) {
    QUIRE_RETURN_IF_ERROR(copier_->AwaitAllLayers(stream_));
  }
  for (int32_t group = 0; group < std::ssize(groups_); ++group) {
    QUIRE_RETURN_IF_ERROR(CopyOnWrite(reservation.copies, group));
  }
  return Schedule(reservation.step, *reservation.batch);
}

absl::Status PageStore::Attend(const StoredStep& step, int32_t layer, AttendArgs args,
                               Stream stream) {
  QUIRE_RETURN_IF_ERROR(failed_chore_);
  QUIRE_RETURN_IF_ERROR(OrderAfterEarlierWork(stream));
  if (scheduled_ != step.id) QUIRE_RETURN_IF_ERROR(Schedule(step.id, *step.batch));
  QUIRE_RETURN_IF_ERROR(step.awaits_loads ? copier_->AwaitLayer(layer, stream_)
                                          : copier_->SendLayer(layer));
  KvCache cache = memory_.View(layer, memory_.config(layer).page_size);
  cache.key_scales = args.cache.key_scales;
  cache.value_scales = args.cache.value_scales;
  args.cache = cache;
  QUIRE_RETURN_IF_ERROR(groups_[memory_.GroupOf(layer)].plan->Attend(args, stream_));
  const int32_t next = memory_.FirstLayerFrom(layer + 1);
  return next < memory_.num_layers() ? copier_->SendLayer(next) : copier_->SendSaves();
}

absl::Status PageStore::Synchronize() {
  QUIRE_RETURN_IF_ERROR(copier_->Synchronize());
  return device_.Synchronize(stream_);
}

}  // namespace quire
