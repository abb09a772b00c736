#include "backend/conformance/row_tensor.h"

#include <algorithm>
#include <cstring>

#include "backend/numeric.h"

namespace quire::conformance {

TokenRows::TokenRows(const Scenario& scenario) : offsets(1, 0), longest(scenario.LongestQuery()) {
  const QueryIndex index = scenario.query_index;
  const bool has_offsets = index == QueryIndex::kOffsets || index == QueryIndex::kBoth;
  for (int s = 0; s < scenario.size(); ++s) {
    const int unused = index == QueryIndex::kBoth ? s % 3 : 0;
    offsets.push_back(offsets.back() +
                      (has_offsets ? scenario.sequences[s].q_len + unused : longest));
  }
  count = std::max<int64_t>(offsets.back(), has_offsets ? scenario.capacity.tokens : 0);
}

RowTensor::RowTensor(const TokenRows& tokens, RowLayout layout, DType type, int64_t heads,
                     int64_t dim, bool misaligned)
    : offsets_(tokens.offsets), type_(type), lead_(misaligned ? 1 : 0) {
  const int64_t gap =
      dim == 1 ? 1 : std::max(8, 16 / SizeOf(type));  // Rows stay aligned to 16 bytes.
  int64_t elements = tokens.count * heads * dim;
  switch (layout) {
    case RowLayout::kDense:
      strides_ = {.token_stride = heads * dim, .head_stride = dim};
      break;
    case RowLayout::kSliced:
      strides_ = {.token_stride = (heads + 1) * (dim + gap), .head_stride = dim + gap};
      elements = tokens.count * strides_.token_stride;
      break;
    case RowLayout::kHeadMajor:
      strides_ = {.token_stride = dim, .head_stride = tokens.count * dim};
      break;
    case RowLayout::kPerSequence:
      strides_ = {.token_stride = dim, .head_stride = (tokens.longest + 1) * dim};
      strides_.sequence_stride = heads * strides_.head_stride;
      elements = (std::ssize(offsets_) - 1) * strides_.sequence_stride;
      break;
  }
  bytes_.assign((lead_ + elements) * SizeOf(type), kPoison);
}

std::byte* RowTensor::At(int sequence, int token, int head) {
  const int64_t start = strides_.sequence_stride != 0 ? sequence * strides_.sequence_stride
                                                      : offsets_[sequence] * strides_.token_stride;
  return &bytes_[(lead_ + start + (token * strides_.token_stride) + (head * strides_.head_stride)) *
                 SizeOf(type_)];
}

void RowTensor::Store(int sequence, int token, int head, std::span<const float> row) {
  StoreElements(type_, row, At(sequence, token, head));
}

void RowTensor::StoreIndices(int sequence, int token, int head, std::span<const int32_t> row) {
  std::memcpy(At(sequence, token, head), row.data(), row.size_bytes());
}

void RowTensor::UsePoison(std::byte poison) {
  poison_ = poison;
  std::ranges::fill(bytes_, poison);
}

void RowTensor::TakeIndices(int sequence, int token, int head, std::span<int32_t> row) {
  std::byte* stored = At(sequence, token, head);
  std::memcpy(row.data(), stored, row.size_bytes());
  std::fill_n(stored, row.size_bytes(), poison_);
}

void RowTensor::Take(int sequence, int token, int head, std::span<float> row) {
  std::byte* stored = At(sequence, token, head);
  LoadElements(type_, stored, row);
  std::fill_n(stored, row.size() * SizeOf(type_), poison_);
}

bool RowTensor::HoldsOnlyPoison() const {
  return std::ranges::count(bytes_, poison_) == std::ssize(bytes_);
}

}  // namespace quire::conformance
