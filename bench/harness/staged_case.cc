#include "bench/harness/staged_case.h"

#include <cmath>

#include "util/status_macros.h"

namespace quire {
namespace {

constexpr size_t kRegionAlignment = 1024;

// Where each tensor starts in NormalData. The cache starts at 0, and an odd start keeps a query
// from ever being equal to a key.
constexpr int64_t kQueryStart = 500001;
constexpr int64_t kNewKeysStart = 1000003;
constexpr int64_t kNewValuesStart = 1500005;
constexpr int64_t kWeightsStart = 250007;

}  // namespace

StagedCase::StagedCase(const Workload& workload, const CaseLayout& layout, int copies,
                       size_t workspace_bytes, const NormalData& query_data,
                       const NormalData& cache_data)
    : workload_(workload),
      config_(workload.config),
      format_(FormatOf(config_)),
      layout_(layout),
      copies_(copies),
      query_data_(query_data),
      cache_data_(cache_data) {
  // Comparable to the sum over all keys, or a kernel that dropped the sinks would pass.
  for (int head = 0; head < config_.query_heads; ++head) {
    sinks_.push_back(std::log(workload.kv_lens[0]) + *query_data.Row(head));
  }
  if (workload.append) appended_ = query_data.StoredAs(config_.kv_type);
  const size_t tokens = layout.limits.max_tokens;
  const size_t token_bytes = tokens * SizeOf(QueryTypeOf(config_));
  const size_t list_bytes = tokens * config_.selection.max_entries * sizeof(int32_t);
  const bool index = IsIndex(config_);
  const size_t new_bytes = workload.append ? token_bytes * config_.kv_heads : 0;
  const size_t sequences = layout.limits.max_sequences;
  const bool pointers = config_.table_form == PageTableForm::kPointers;
  cache_ = Reserve(layout.CopyElements() * format_.stride_bytes * copies);
  query_ = Reserve(token_bytes * config_.query_heads * config_.key_dim);
  output_ = Reserve(index ? list_bytes : token_bytes * config_.query_heads * config_.value_dim);
  new_keys_ = Reserve(new_bytes * config_.key_dim);
  new_values_ = Reserve(new_bytes * config_.value_dim);
  workspace_ = Reserve(workspace_bytes);
  q_offsets_ = Reserve((sequences + 1) * sizeof(int32_t));
  kv_offsets_ = Reserve((sequences + 1) * sizeof(int32_t));
  kv_lens_ = Reserve(sequences * sizeof(int32_t));
  table_ =
      Reserve(sequences * layout.table_width * (pointers ? 2 * sizeof(void*) : sizeof(int32_t)));
  device_sinks_ = Reserve(sinks_.size() * sizeof(float));
  fp8_scale_ = Reserve(sizeof(float));
  device_entries_ = Reserve(index ? 0 : list_bytes);
  device_first_keys_ = Reserve(workload.key_ranges ? tokens * sizeof(int32_t) : 0);
  device_last_keys_ = Reserve(device_first_keys_.bytes);
  device_weights_ = Reserve(index ? tokens * config_.query_heads * sizeof(float) : 0);
}

StagedCase::Region StagedCase::Reserve(size_t bytes) {
  const Region region = {.offset = bytes_, .bytes = bytes};
  bytes_ += (bytes + kRegionAlignment - 1) / kRegionAlignment * kRegionAlignment;
  return region;
}

// The first copy's key pages and then its value pages. Other copies add a pointer_offset.
std::vector<const void*> StagedCase::PagePointers() const {
  if (config_.table_form != PageTableForm::kPointers) return {};
  const KvCache cache = Args(0).cache;
  std::vector<const void*> pointers;
  for (const CacheTensor& tensor : {cache.keys, cache.values}) {
    const auto* first = static_cast<const std::byte*>(tensor.data);
    for (const int32_t page : layout_.table) {
      const bool absent = page < 0 || first == nullptr;
      pointers.push_back(absent ? nullptr
                                : first + page * tensor.page_stride * format_.stride_bytes);
    }
  }
  return pointers;
}

void StagedCase::MakeSparseInputs() {
  if (format_.packed()) packed_.emplace(config_, layout_.num_pages, cache_data_);
  if (device_entries_.bytes > 0) entries_ = RandomEntries(workload_);
  for (size_t i = 0; i < device_weights_.bytes / sizeof(float); ++i) {
    weights_.push_back(*query_data_.Row(kWeightsStart + i));
  }
  if (!workload_.key_ranges) return;
  for (int s = 0; s < layout_.limits.max_sequences; ++s) {
    for (int query = 0; query < workload_.q_lens[s]; ++query) {
      const KeySpan keys = VisibleKeys(workload_, s, query);
      first_keys_.push_back(keys.begin);
      last_keys_.push_back(keys.end - 1);
    }
  }
}

absl::Status StagedCase::Upload(std::byte* memory, Device& device, Stream stream) {
  memory_ = memory;
  MakeSparseInputs();
  const auto fill = [&](Region region, int64_t first) {
    return query_data_.Fill(At<void>(region), first, region.bytes / SizeOf(QueryTypeOf(config_)),
                            stream);
  };
  const auto copy = [&](Region region, const void* source) {
    if (region.bytes == 0) return absl::OkStatus();
    return device.Copy(At<void>(region), source, region.bytes, stream);
  };
  const std::vector<const void*> pointers = PagePointers();
  absl::Status status =
      packed_ ? packed_->Fill(At<std::byte>(cache_), cache_.bytes, device, stream)
              : cache_data_.Fill(At<void>(cache_), 0, layout_.CopyElements() * copies_, stream);
  status.Update(fill(query_, kQueryStart));
  status.Update(fill(new_keys_, kNewKeysStart));
  status.Update(fill(new_values_, kNewValuesStart));
  status.Update(copy(q_offsets_, layout_.q_offsets.data()));
  status.Update(copy(kv_offsets_, layout_.kv_offsets.data()));
  status.Update(copy(kv_lens_, workload_.kv_lens.data()));
  status.Update(pointers.empty() ? copy(table_, layout_.table.data())
                                 : copy(table_, pointers.data()));
  status.Update(copy(device_sinks_, sinks_.data()));
  status.Update(copy(fp8_scale_, &NormalData::kFp8Scale));
  status.Update(copy(device_entries_, entries_.data()));
  status.Update(copy(device_first_keys_, first_keys_.data()));
  status.Update(copy(device_last_keys_, last_keys_.data()));
  status.Update(copy(device_weights_, weights_.data()));
  status.Update(device.Synchronize(stream));  // Even after a failure: `pointers` is about to die.
  return status;
}

Batch StagedCase::batch() const {
  Batch batch = {.num_sequences = layout_.limits.max_sequences,
                 .num_tokens = layout_.limits.max_tokens,
                 .q_offsets = At<int32_t>(q_offsets_),
                 .kv_lens = At<int32_t>(kv_lens_)};
  if (workload_.key_ranges) {
    batch.key_ranges = {At<int32_t>(device_first_keys_), At<int32_t>(device_last_keys_)};
  }
  PageTable& pages = batch.pages;
  pages.row_stride = pages.width = layout_.table_width;
  if (config_.table_form == PageTableForm::kRagged) {
    pages.offsets = At<int32_t>(kv_offsets_);
  } else if (config_.table_form == PageTableForm::kPointers) {
    pages.key_pages = At<const void*>(table_);
    if (!config_.latent) pages.value_pages = pages.key_pages + layout_.table.size();
  } else {
    pages.entries = At<int32_t>(table_);
  }
  return batch;
}

AttendArgs StagedCase::Args(int copy) const {
  const int64_t copy_offset = copy * layout_.CopyElements() * format_.stride_bytes;
  const bool pointers = config_.table_form == PageTableForm::kPointers;
  const auto tensor = [&](int64_t first_element, int64_t dim) -> CacheTensor {
    return {.data = At<std::byte>(cache_) + (pointers ? 0 : copy_offset) +
                    first_element * format_.stride_bytes,
            .page_stride = layout_.page_size * dim * config_.kv_heads,
            .token_stride = dim * config_.kv_heads,
            .head_stride = dim};
  };
  AttendArgs args = {
      .query = DenseRows(At<const void>(query_), config_.query_heads, config_.key_dim),
      .cache = {.keys = tensor(0, packed_ ? format_.head_bytes() : config_.key_dim),
                .num_pages = layout_.num_pages,
                .pointer_offset = pointers ? copy_offset : 0},
      .output = DenseRows(At<void>(output_), config_.query_heads, config_.value_dim),
      .scale = scale(),
      .soft_cap = workload_.soft_cap,
      .sinks = workload_.sinks ? At<float>(device_sinks_) : nullptr};
  if (!entries_.empty()) {
    args.selection.entries = {At<int32_t>(device_entries_), config_.selection.max_entries};
  }
  const Scales scales = {format_.takes_scales() ? At<float>(fp8_scale_) : nullptr};
  args.cache.key_scales = scales;
  if (workload_.append) {
    args.append.keys = DenseRows(At<const void>(new_keys_), config_.kv_heads, config_.key_dim);
  }
  if (config_.latent) return args;
  args.cache.values = tensor(layout_.key_elements, config_.value_dim);
  args.cache.value_scales = scales;
  if (workload_.append) {
    args.append.values =
        DenseRows(At<const void>(new_values_), config_.kv_heads, config_.value_dim);
  }
  return args;
}

TopKeysArgs StagedCase::IndexArgs(int copy) const {
  const AttendArgs args = Args(copy);
  return {.query = args.query,
          .weights = DenseRows(At<const float>(device_weights_), config_.query_heads, 1),
          .cache = args.cache,
          .entries = DenseRows(At<int32_t>(output_), 1, config_.selection.max_entries)};
}

std::span<const int32_t> StagedCase::Entries(int64_t token) const {
  const int64_t length = config_.selection.max_entries;
  return std::span(entries_).subspan(token * length, length);
}

float StagedCase::Weight(int64_t token, int head) const {
  return weights_[token * config_.query_heads + head];
}

float StagedCase::scale() const { return 1 / std::sqrt(static_cast<float>(config_.key_dim)); }

const float* StagedCase::Query(int64_t token, int head) const {
  return query_data_.Row(kQueryStart + (token * config_.query_heads + head) * config_.key_dim);
}

int64_t StagedCase::AppendedToken(int sequence, int64_t position) const {
  const int64_t from_end = workload_.kv_lens[sequence] - position;
  if (!workload_.append || from_end > workload_.q_lens[sequence]) return -1;
  return layout_.q_offsets[sequence + 1] - from_end;
}

const float* StagedCase::Key(int sequence, int64_t position, int kv_head) const {
  const auto row = [&](int64_t token) {
    return (token * config_.kv_heads + kv_head) * config_.key_dim;
  };
  if (const int64_t token = AppendedToken(sequence, position); token >= 0) {
    return &appended_[(kNewKeysStart + row(token)) % NormalData::kPeriod];
  }
  if (packed_) {
    return packed_->Key(last_copy() * layout_.num_pages * layout_.page_size +
                        layout_.Slot(sequence, position));
  }
  return cache_data_.Row(last_copy() * layout_.CopyElements() +
                         row(layout_.Slot(sequence, position)));
}

const float* StagedCase::Value(int sequence, int64_t position, int kv_head) const {
  if (config_.latent) return Key(sequence, position, kv_head);
  const auto row = [&](int64_t token) {
    return (token * config_.kv_heads + kv_head) * config_.value_dim;
  };
  if (const int64_t token = AppendedToken(sequence, position); token >= 0) {
    return &appended_[(kNewValuesStart + row(token)) % NormalData::kPeriod];
  }
  return cache_data_.Row(last_copy() * layout_.CopyElements() + layout_.key_elements +
                         row(layout_.Slot(sequence, position)));
}

}  // namespace quire
