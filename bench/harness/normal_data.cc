#include "bench/harness/normal_data.h"

#include <algorithm>
#include <random>

#include "backend/kv_format.h"
#include "backend/numeric.h"
#include "util/status_macros.h"

namespace quire {
namespace {

float ScaleOf(DType type) {
  return FormatOf({.kv_type = type}).takes_scales() ? NormalData::kFp8Scale : 1;
}

}  // namespace

absl::StatusOr<NormalData> NormalData::Create(DType type, Device& device, Stream stream) {
  NormalData data(type, device);
  std::vector<float>& values = data.values_;
  values.resize(kPeriod);
  std::mt19937 random(static_cast<int>(type));
  std::normal_distribution<float> normal(0, 1 / ScaleOf(type));
  std::ranges::generate(values, [&] { return normal(random); });

  std::vector<std::byte> stored(kPeriod * SizeOf(type));
  StoreElements(type, values, stored.data());
  LoadElements(type, stored.data(), values);
  for (float& value : values) value *= ScaleOf(type);
  values.resize(kPeriod + kLongestRow);
  std::copy_n(values.begin(), kLongestRow, values.begin() + kPeriod);

  QUIRE_ASSIGN_OR_RETURN(data.block_, device.Allocate(stored.size()));
  QUIRE_RETURN_IF_ERROR(device.Copy(data.block_.get(), stored.data(), stored.size(), stream));
  QUIRE_RETURN_IF_ERROR(device.Synchronize(stream));
  return data;
}

std::vector<float> NormalData::StoredAs(DType type) const {
  std::vector<float> stored = values_;
  for (float& value : stored) value = RoundTo(type, value / ScaleOf(type)) * ScaleOf(type);
  return stored;
}

absl::Status NormalData::Fill(void* destination, int64_t first, int64_t count,
                              Stream stream) const {
  const int64_t size = SizeOf(type_);
  auto* const start = static_cast<std::byte*>(destination);
  const auto copy = [&](int64_t at, const std::byte* source, int64_t elements) {
    elements = std::min(elements, count - at);
    if (elements <= 0) return absl::OkStatus();
    return device_->Copy(start + at * size, source, elements * size, stream);
  };
  QUIRE_RETURN_IF_ERROR(copy(0, block_.get() + first * size, kPeriod - first));
  QUIRE_RETURN_IF_ERROR(copy(kPeriod - first, block_.get(), first));
  for (int64_t done = kPeriod; done < count; done *= 2) {
    QUIRE_RETURN_IF_ERROR(copy(done, start, done));
  }
  return absl::OkStatus();
}

}  // namespace quire
