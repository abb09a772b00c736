// One client's inputs and outputs, laid out in one block of memory.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "bench/load/stand_in_model.h"
#include "bench/load/target.h"
#include "quire/device.h"

namespace quire::load {

// Bytes of the block.
struct Extent {
  size_t offset = 0;
  size_t size = 0;
};

struct LayerExtents {
  Extent query;
  Extent key;
  Extent value;  // Empty for a latent group.
  Extent output;
};

// Queries are written once, and a step copies its keys and values once for each variant, not for
// each layer. On a GPU, long runs are copied within the device.
class StepTensors {
 public:
  // `model` and `device` outlive this.
  StepTensors(const StandInModel& model, int32_t step_tokens, Device& device, Stream stream);

  size_t bytes() const { return bytes_; }

  // Takes bytes() of the device's memory, and writes the queries.
  absl::Status Attach(Buffer block);
  std::byte* at(Extent extent) const { return block_.get() + extent.offset; }

  // Enqueues the writing of a step's keys and values.
  // REQUIRES: the work of the previous call has finished.
  absl::Status Gather(absl::Span<const Chunk> chunks);

  // The layer that `samples` names gets an output that no other layer overwrites.
  LayerExtents Layer(int32_t layer, absl::Span<const Sample> samples) const;

  // REQUIRES: the step's outputs are complete.
  absl::Status Collect(absl::Span<Sample> samples);

 private:
  struct KvTensor {
    StandInModel::Place place;
    Role role = Role::kKey;
    size_t row_bytes = 0;
    size_t offset = 0;
  };

  bool on_host() const { return device_.info().kind == DeviceKind::kHost; }
  size_t Reserve(size_t bytes);
  // Fills `destination` with repeats of `period`.
  absl::Status Tile(std::span<const std::byte> period, std::byte* destination, size_t bytes);
  absl::Status GatherTensor(const KvTensor& tensor, absl::Span<const Chunk> chunks);
  int64_t QueryStart(int32_t layer) const;

  const StandInModel& model_;
  Device& device_;
  const Stream stream_;
  const size_t element_bytes_;

  size_t bytes_ = 0;
  Extent queries_;
  std::array<size_t, 2> outputs_ = {};  // For the other layers, and for the sampled one.
  std::vector<KvTensor> kv_tensors_;    // By group, variant and role.
  size_t source_bytes_ = 0;

  Buffer block_;
  Buffer source_;   // The model's KV sequence, as far as any run reaches.
  Buffer staging_;  // On a GPU: where single rows are collected, to be sent together.
  size_t staged_ = 0;
  int64_t steps_ = 0;
  size_t tokens_ = 0;  // Of the current step.
};

}  // namespace quire::load
