#include "bench/load/step_tensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backend/numeric.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

constexpr size_t kAlignment = 256;
// A layer's queries start at one of so many places, kAlignment elements apart.
constexpr int64_t kQueryStarts = 4093;
constexpr size_t kStagingBytes = 16 << 20;

}  // namespace

StepTensors::StepTensors(const StandInModel& model, int32_t step_tokens, Device& device,
                         Stream stream)
    : model_(model), device_(device), stream_(stream), element_bytes_(SizeOf(model.type())) {
  const std::vector<ModelGroup>& groups = model.shape().groups;
  int64_t query_elements = 0;
  int64_t output_elements = 0;
  for (int32_t group = 0; group < std::ssize(groups); ++group) {
    const AttentionConfig& config = groups[group].config;
    query_elements = std::max(query_elements, QueryElements(config));
    output_elements = std::max(output_elements, OutputElements(config));
    for (int32_t variant = 0; variant < StandInModel::kVariants; ++variant) {
      const bool used = variant < std::ssize(groups[group].layers);
      for (const Role role : {Role::kKey, Role::kValue}) {
        const size_t row_bytes = used ? KvElements(config, role) * element_bytes_ : 0;
        kv_tensors_.push_back(
            {{group, variant}, role, row_bytes, Reserve(step_tokens * row_bytes)});
        source_bytes_ =
            std::max(source_bytes_, model.kv_period().size() + kBlockTokens * row_bytes);
      }
    }
  }
  queries_.size = (kQueryStarts * kAlignment + step_tokens * query_elements) * element_bytes_;
  queries_.offset = Reserve(queries_.size);
  for (size_t& output : outputs_) output = Reserve(step_tokens * output_elements * element_bytes_);
}

size_t StepTensors::Reserve(size_t bytes) {
  return std::exchange(bytes_, bytes_ + (bytes + kAlignment - 1) / kAlignment * kAlignment);
}

absl::Status StepTensors::Tile(std::span<const std::byte> period, std::byte* destination,
                               size_t bytes) {
  for (size_t done = 0; done < bytes; done += period.size()) {
    QUIRE_RETURN_IF_ERROR(device_.Copy(destination + done, period.data(),
                                       std::min(period.size(), bytes - done), stream_));
  }
  return absl::OkStatus();
}

absl::Status StepTensors::Attach(Buffer block) {
  block_ = std::move(block);
  QUIRE_ASSIGN_OR_RETURN(source_, device_.Allocate(source_bytes_));
  if (!on_host()) {
    QUIRE_ASSIGN_OR_RETURN(staging_, device_.AllocatePinned(kStagingBytes));
  }
  QUIRE_RETURN_IF_ERROR(Tile(model_.kv_period(), source_.get(), source_bytes_));
  QUIRE_RETURN_IF_ERROR(Tile(model_.query_period(), at(queries_), queries_.size));
  return device_.Synchronize(stream_);
}

absl::Status StepTensors::GatherTensor(const KvTensor& tensor, absl::Span<const Chunk> chunks) {
  const auto source_offset = [&](const Chunk& chunk, int32_t position) {
    return model_.RowStart(tensor.place, tensor.role, *chunk.request, position) * element_bytes_;
  };
  std::byte* next = block_.get() + tensor.offset;

  // Decodes lead a batch, and one upload of them all is cheaper than a device copy for each.
  const size_t first_staged = staged_;
  const std::span<const std::byte> period = model_.kv_period();
  for (; !on_host() && !chunks.empty() && chunks.front().count == 1 &&
         staged_ + tensor.row_bytes <= kStagingBytes;
       chunks.remove_prefix(1)) {
    const size_t offset = source_offset(chunks.front(), chunks.front().begin) % period.size();
    for (size_t done = 0; done < tensor.row_bytes;) {
      const std::span<const std::byte> rest = period.subspan((offset + done) % period.size());
      const size_t size = std::min(rest.size(), tensor.row_bytes - done);
      std::memcpy(staging_.get() + staged_, rest.data(), size);
      staged_ += size;
      done += size;
    }
  }
  if (const size_t size = staged_ - first_staged; size > 0) {
    QUIRE_RETURN_IF_ERROR(device_.Copy(next, staging_.get() + first_staged, size, stream_));
    next += size;
  }

  for (const Chunk& chunk : chunks) {
    const int32_t end = chunk.begin + chunk.count;
    for (int32_t position = chunk.begin; position < end;) {
      const int32_t rows = chunk.request->RunLength(position, end);
      QUIRE_RETURN_IF_ERROR(device_.Copy(next, source_.get() + source_offset(chunk, position),
                                         rows * tensor.row_bytes, stream_));
      next += rows * tensor.row_bytes;
      position += rows;
    }
  }
  return absl::OkStatus();
}

absl::Status StepTensors::Gather(absl::Span<const Chunk> chunks) {
  ++steps_;
  staged_ = 0;
  tokens_ = 0;
  for (const Chunk& chunk : chunks) tokens_ += chunk.count;
  for (const KvTensor& tensor : kv_tensors_) {
    if (tensor.row_bytes > 0) QUIRE_RETURN_IF_ERROR(GatherTensor(tensor, chunks));
  }
  return absl::OkStatus();
}

int64_t StepTensors::QueryStart(int32_t layer) const {
  constexpr int64_t kStride = 1021;
  return (steps_ * model_.shape().num_layers() + layer) * kStride % kQueryStarts *
         int64_t{kAlignment};
}

LayerExtents StepTensors::Layer(int32_t layer, absl::Span<const Sample> samples) const {
  const auto [group, variant] = model_.PlaceOf(layer);
  const AttentionConfig& config = model_.GroupOf(layer).config;
  const size_t first = 2 * static_cast<size_t>(group * StandInModel::kVariants + variant);
  const KvTensor& keys = kv_tensors_[first];
  const KvTensor& values = kv_tensors_[first + 1];
  const bool sampled = !samples.empty() && samples.front().layer == layer;
  const size_t new_rows = model_.shape().KeysOf(layer) == layer ? tokens_ : 0;
  return {.query = {queries_.offset + QueryStart(layer) * element_bytes_,
                    tokens_ * QueryElements(config) * element_bytes_},
          .key = {keys.offset, new_rows * keys.row_bytes},
          .value = {values.offset, new_rows * values.row_bytes},
          .output = {outputs_[sampled ? 1 : 0], tokens_ * OutputElements(config) * element_bytes_}};
}

absl::Status StepTensors::Collect(absl::Span<Sample> samples) {
  std::vector<std::byte> stored;
  for (Sample& sample : samples) {
    const AttentionConfig& config = model_.GroupOf(sample.layer).config;
    const int64_t index = int64_t{sample.row} * config.query_heads + sample.head;
    stored.resize(config.value_dim * element_bytes_);
    QUIRE_RETURN_IF_ERROR(device_.Copy(
        stored.data(), block_.get() + outputs_[1] + index * stored.size(), stored.size(), stream_));
    QUIRE_RETURN_IF_ERROR(device_.Synchronize(stream_));
    sample.query_start = QueryStart(sample.layer) + index * config.key_dim;
    sample.output.resize(config.value_dim);
    LoadElements(model_.type(), stored.data(), sample.output);
  }
  return absl::OkStatus();
}

}  // namespace quire::load
