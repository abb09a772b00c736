// A [tokens, heads, dim] tensor in any layout. Whatever is not a row of a sequence holds poison.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/conformance/harness.h"
#include "backend/conformance/scenario.h"

namespace quire::conformance {

// Which rows of a batch's tensors belong to which sequence.
struct TokenRows {
  explicit TokenRows(const Scenario& scenario);

  std::vector<int64_t> offsets;
  int64_t count = 0;  // Padding included.
  int64_t longest = 0;
};

// A tensor of int32 is laid out as one of this type.
inline constexpr DType kIndexType = DType::kFloat32;

class RowTensor {
 public:
  RowTensor(const TokenRows& tokens, RowLayout layout, DType type, int64_t heads, int64_t dim,
            bool misaligned = false);

  void Store(int sequence, int token, int head, std::span<const float> row);
  void StoreIndices(int sequence, int token, int head, std::span<const int32_t> row);
  // Fills the tensor with another poison.
  void UsePoison(std::byte poison);

  template <typename Element>
  Rows<Element> Upload(DeviceMemory& memory) {
    uploaded_ = memory.Upload(bytes_);
    void* data = uploaded_ == nullptr ? nullptr : uploaded_ + (lead_ * SizeOf(type_));
    return {static_cast<Element*>(data), strides_.token_stride, strides_.head_stride,
            strides_.sequence_stride};
  }

  void PoisonOnDevice(DeviceMemory& memory) const {
    memory.Poison(uploaded_, bytes_.size(), poison_);
  }
  void Download(DeviceMemory& memory) { bytes_ = memory.Read(uploaded_, bytes_.size()); }

  // Reads a row and leaves poison in its place.
  void Take(int sequence, int token, int head, std::span<float> row);
  void TakeIndices(int sequence, int token, int head, std::span<int32_t> row);
  // Once every row has been taken, whether anything else was written.
  bool HoldsOnlyPoison() const;

 private:
  std::byte* At(int sequence, int token, int head);

  std::vector<int64_t> offsets_;
  DType type_;
  int64_t lead_;
  std::byte poison_ = kPoison;
  Rows<void> strides_;
  std::vector<std::byte> bytes_;
  std::byte* uploaded_ = nullptr;
};

}  // namespace quire::conformance
