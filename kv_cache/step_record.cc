#include "kv_cache/step_record.h"

#include <cmath>
#include <utility>

#include "backend/kv_format.h"
#include "kv_cache/hashes.h"
#include "util/status_macros.h"

namespace quire {

StepRecord::StepRecord(Device& device, PinnedPool& pinned, int32_t num_layers, int32_t entries,
                       bool reads_arrays)
    : device_(device),
      pinned_(pinned),
      entries_(entries),
      reads_arrays_(reads_arrays),
      layers_(num_layers) {}

absl::StatusOr<StepRecord::Table> StepRecord::Read(const float* data, int32_t rows,
                                                   int64_t row_stride, int32_t width,
                                                   Stream stream) {
  if (data == nullptr) return Table{};
  if (row_stride == 0) rows = 1;
  const size_t bytes = sizeof(float) * rows * width;
  if (blocks_.empty() || used_ + bytes > blocks_.back()->bytes) {
    QUIRE_ASSIGN_OR_RETURN(PinnedPool::Lease block, pinned_.Borrow(bytes));
    blocks_.push_back(std::move(block));
    used_ = 0;
  }
  auto* copy = reinterpret_cast<float*>(blocks_.back()->memory.get() + used_);
  used_ += bytes;
  const int64_t copies = row_stride == width ? 1 : rows;
  for (int64_t row = 0; row < copies; ++row) {
    QUIRE_RETURN_IF_ERROR(
        device_.Copy(copy + row * width, data + row * row_stride, bytes / copies, stream));
  }
  QUIRE_RETURN_IF_ERROR(blocks_.back()->last_copy->Record(stream));
  return Table{copy, rows, width};
}

absl::Status StepRecord::NoteWrite(int32_t layer, const AttentionConfig& config,
                                   const AttendArgs& args, Stream stream) {
  Layer noted = {.config = &config,
                 .scale = args.scale.value_or(static_cast<float>(1 / std::sqrt(config.key_dim))),
                 .soft_cap = args.soft_cap};
  if (reads_arrays_) {
    const auto read_scales = [&](const Scales& scales) {
      return Read(scales.data, config.kv_heads, scales.head_stride, 1, stream);
    };
    QUIRE_ASSIGN_OR_RETURN(noted.key_scales, read_scales(args.cache.key_scales));
    QUIRE_ASSIGN_OR_RETURN(noted.value_scales, read_scales(args.cache.value_scales));
    QUIRE_ASSIGN_OR_RETURN(noted.sinks, Read(args.sinks, 1, 0, config.query_heads, stream));
    QUIRE_ASSIGN_OR_RETURN(
        noted.slopes,
        Read(args.alibi_slopes, entries_, args.alibi_sequence_stride, config.query_heads, stream));
  }
  layers_[layer] = noted;
  return absl::OkStatus();
}

// Equal settings have one checksum, however they were spelled.
uint64_t StepRecord::ChecksumOfArrays(int32_t entry) const {
  std::vector<float> values;
  const auto add_scales = [&](const Table& scales, int32_t heads) {
    for (int32_t head = 0; head < heads; ++head) {
      values.push_back(scales.data == nullptr ? 1 : scales.Row(head)[0]);
    }
  };
  const auto add_row = [&](absl::Span<const float> row) {
    values.push_back(static_cast<float>(row.size()));
    values.insert(values.end(), row.begin(), row.end());
  };
  for (const std::optional<Layer>& layer : layers_) {
    if (!layer) continue;
    if (FormatOf(*layer->config).takes_scales()) {
      add_scales(layer->key_scales, layer->config->kv_heads);
      if (!layer->config->latent) add_scales(layer->value_scales, layer->config->kv_heads);
    }
    add_row(layer->sinks.Row(0));
    add_row(layer->slopes.Row(entry));
  }
  return Checksum(AsBytes(values));
}

absl::StatusOr<StepSettings> StepRecord::Summarise() const {
  std::vector<float> numbers;
  bool differs_by_entry = false;
  for (const std::optional<Layer>& layer : layers_) {
    if (!layer) continue;
    numbers.insert(numbers.end(), {layer->scale, layer->soft_cap});
    differs_by_entry |= layer->slopes.rows > 1;
  }
  StepSettings settings = {.numbers = Checksum(AsBytes(numbers))};
  if (!reads_arrays_) return settings;
  for (const PinnedPool::Lease& block : blocks_) {
    QUIRE_RETURN_IF_ERROR(block->last_copy->Synchronize());
  }
  for (int32_t entry = 0; entry < (differs_by_entry ? entries_ : 1); ++entry) {
    settings.arrays.push_back(ChecksumOfArrays(entry));
  }
  return settings;
}

}  // namespace quire
