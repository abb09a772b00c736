// What Attend was given in each layer of one step.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/pinned_pool.h"
#include "quire/device.h"
#include "quire/types.h"

namespace quire {

// Not thread-safe.
class StepRecord {
 public:
  // Without `reads_arrays` it copies nothing from the device, and never waits for it.
  StepRecord(Device& device, PinnedPool& pinned, int32_t num_layers, int32_t entries,
             bool reads_arrays);

  bool IsWritten(int32_t layer) const { return layers_[layer].has_value(); }

  // After an Attend that wrote `layer`, and on its stream. `config` outlives the record.
  absl::Status NoteWrite(int32_t layer, const AttentionConfig& config, const AttendArgs& args,
                         Stream stream);

  // Waits for the arrays. docs/export-format.md defines the checksums, since exports store them.
  absl::StatusOr<StepSettings> Summarise() const;

 private:
  // The host's copy of an array. With one row, that stands for all.
  struct Table {
    const float* data = nullptr;
    int32_t rows = 0;
    int32_t width = 0;

    absl::Span<const float> Row(int32_t row) const {
      return {data + (rows > 1 ? row * width : 0), static_cast<size_t>(width)};
    }
  };

  struct Layer {
    const AttentionConfig* config = nullptr;
    float scale = 0;
    float soft_cap = 0;
    Table key_scales = {};  // A row for each KV head, as in value_scales.
    Table value_scales = {};
    Table sinks = {};
    Table slopes = {};  // A row for each entry.
  };

  absl::StatusOr<Table> Read(const float* data, int32_t rows, int64_t row_stride, int32_t width,
                             Stream stream);
  uint64_t ChecksumOfArrays(int32_t entry) const;

  Device& device_;
  PinnedPool& pinned_;
  const int32_t entries_;
  const bool reads_arrays_;
  std::vector<std::optional<Layer>> layers_;
  std::vector<PinnedPool::Lease> blocks_;
  size_t used_ = 0;  // Bytes of the last of blocks_.
};

}  // namespace quire
