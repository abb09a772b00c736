// Standard normal inputs of any size, made in milliseconds and known to the host.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/device.h"

namespace quire {

// An endless sequence that repeats one random block. The device tiles the block and the host
// indexes it, so checking a result needs no download of the inputs.
class NormalData {
 public:
  // 16 times a prime: tiles stay aligned for fast copies, and no page or row size divides it.
  static constexpr int64_t kPeriod = 16 * 130003;
  static constexpr int64_t kLongestRow = 4096;
  // An FP8 element x means x * kFp8Scale. A kernel that ignored a scale of 1 would pass.
  static constexpr float kFp8Scale = 0.5F;

  static absl::StatusOr<NormalData> Create(DType type, Device& device, Stream stream);

  // The meaning of elements `index` onwards, for kLongestRow elements.
  const float* Row(int64_t index) const { return values_.data() + index % kPeriod; }

  // What Row(0) onwards would mean after being written to a cache of `type`.
  std::vector<float> StoredAs(DType type) const;

  // Writes `count` elements to `destination`, from element `first` on. REQUIRES: first < kPeriod.
  absl::Status Fill(void* destination, int64_t first, int64_t count, Stream stream) const;

 private:
  NormalData(DType type, Device& device) : type_(type), device_(&device) {}

  DType type_;
  Device* device_;
  std::vector<float> values_;
  Buffer block_;
};

}  // namespace quire
