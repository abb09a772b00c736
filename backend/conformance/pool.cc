#include "backend/conformance/pool.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "backend/numeric.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr int64_t kPagePadding = 32;  // Elements.
constexpr int64_t kDistantBytes = int64_t{1} << 32;

std::vector<std::byte> Poisoned(size_t bytes, DType type, Poison poison) {
  std::vector<std::byte> filled(bytes, poison == Poison::kZero ? std::byte{0} : kPoison);
  if (poison != Poison::kInfinity) return filled;
  // FP8 has no infinity, but a second NaN.
  std::array<std::byte, 4> element = {std::byte{0x7F}};
  if (type != DType::kFloat8E4M3) StoreElements(type, {&kInfinity, 1}, element.data());
  for (size_t i = 0; i < bytes; ++i) filled[i] = element[i % SizeOf(type)];
  return filled;
}

}  // namespace

Pool::Pool(const Scenario& scenario, int64_t pages)
    : config_(scenario.config),
      format_(FormatOf(config_)),
      element_bytes_(format_.stride_bytes),
      pages_(pages),
      page_size_(config_.table_form == PageTableForm::kRagged ? 1 : config_.page_size) {
  // Only this layout keeps the K and V of a page together, so that one gap moves both.
  const int64_t elements =
      LayOut(scenario.distant_pages ? CacheLayout::kInterleaved : scenario.cache_layout);
  if (scenario.distant_pages)
    gap_pages_ = (kDistantBytes / (keys_.strides.page_stride * element_bytes_)) + 1;
  bytes_ =
      Poisoned((elements * element_bytes_) + (2 * kGuardBytes), config_.kv_type, scenario.poison);
}

int64_t Pool::LayOut(CacheLayout layout) {
  const bool ragged = config_.table_form == PageTableForm::kRagged;
  const int64_t pages = ragged ? 1 : pages_;
  const int64_t tokens = ragged ? pages_ : page_size_;
  if (format_.packed()) return LayOutPacked(layout, pages, tokens);
  const int64_t heads = config_.kv_heads;
  const int64_t key_dim = config_.key_dim;
  const int64_t row = key_dim + (config_.latent ? 0 : config_.value_dim);
  if (layout == CacheLayout::kInterleaved) {
    const int64_t page = (tokens * heads * row) + kPagePadding;
    keys_.strides = {.page_stride = page, .token_stride = heads * row, .head_stride = row};
    values_ = {.offset = key_dim, .strides = keys_.strides};
    return pages * page;
  }
  if (layout == CacheLayout::kHeadsOutermost) {
    keys_.strides = {
        .page_stride = tokens * row, .token_stride = row, .head_stride = pages * tokens * row};
    values_ = {.offset = key_dim, .strides = keys_.strides};
  } else {
    const bool by_token = layout == CacheLayout::kTokenMajor;
    const auto strides = [&](int64_t dim) {
      return CacheTensor{.page_stride = tokens * heads * dim,
                         .token_stride = by_token ? heads * dim : dim,
                         .head_stride = by_token ? dim : tokens * dim};
    };
    keys_.strides = strides(key_dim);
    values_ = {.offset = pages * tokens * heads * key_dim, .strides = strides(config_.value_dim)};
  }
  return pages * tokens * heads * row;
}

int64_t Pool::LayOutPacked(CacheLayout layout, int64_t pages, int64_t tokens) {
  const int64_t bytes = format_.head_bytes();
  const bool has_gaps = layout == CacheLayout::kHeadsOutermost && !format_.splits_tokens();
  const int64_t token_stride = bytes + (has_gaps ? kPagePadding : 0);
  int64_t multiple = layout == CacheLayout::kHeadMajor ? 1 : 16;
  if (layout == CacheLayout::kInterleaved) multiple = 576;
  const int64_t page = ((tokens * token_stride) + multiple - 1) / multiple * multiple;
  keys_.strides = {.page_stride = page, .token_stride = token_stride, .head_stride = bytes};
  return pages * page;
}

std::byte* Pool::At(const View& view, int64_t slot, int64_t head, int64_t TokenPlace::* part) {
  const bool ragged = config_.table_form == PageTableForm::kRagged;
  const int64_t page = ragged ? 0 : slot / page_size_;
  const int64_t element =
      view.offset + (page * view.strides.page_stride) + (head * view.strides.head_stride);
  const TokenPlace place =
      format_.Place(slot - (page * page_size_), view.strides.token_stride, page_size_);
  return &bytes_[kGuardBytes + (element * element_bytes_) + place.*part];
}

size_t Pool::GapBytes() const { return gap_pages_ * keys_.strides.page_stride * element_bytes_; }

size_t Pool::BytesBeforeGap() const {
  if (gap_pages_ == 0) return bytes_.size();
  return kGuardBytes + (pages_ / 2 * keys_.strides.page_stride * element_bytes_);
}

void Pool::Refresh(DeviceMemory& memory) const {
  const size_t cut = BytesBeforeGap();
  memory.Write(uploaded_, std::span(bytes_).first(cut));
  memory.Write(uploaded_ + cut + GapBytes(), std::span(bytes_).subspan(cut));
}

KvCache Pool::Upload(DeviceMemory& memory) {
  uploaded_ = memory.Allocate(bytes_.size() + GapBytes());
  if (uploaded_ == nullptr) return {};
  Refresh(memory);
  const auto tensor = [&](const View& view) {
    CacheTensor result = view.strides;
    result.data = uploaded_ + kGuardBytes + (view.offset * element_bytes_);
    if (config_.table_form == PageTableForm::kRagged) result.page_stride = 0;
    return result;
  };
  return {.keys = tensor(keys_),
          .values = config_.latent ? CacheTensor{} : tensor(values_),
          .num_pages = pages_ + gap_pages_};
}

absl::Status Pool::Compare(DeviceMemory& memory) const {
  const size_t cut = BytesBeforeGap();
  std::vector<std::byte> got = memory.Read(uploaded_, cut);
  const std::vector<std::byte> rest =
      memory.Read(uploaded_ + cut + GapBytes(), bytes_.size() - cut);
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  got.insert(got.end(), rest.begin(), rest.end());
  if (std::memcmp(got.data(), bytes_.data(), got.size()) == 0) return absl::OkStatus();

  const int64_t element = (std::ranges::mismatch(got, bytes_).in1 - got.begin()) / element_bytes_;
  if (format_.packed()) {
    const int64_t page_stride = keys_.strides.page_stride;
    return Failure("the cache first differs at byte %d of page %d: got %#04x, want %#04x",
                   (element - kGuardBytes) % page_stride, (element - kGuardBytes) / page_stride,
                   std::to_integer<int>(got[element]), std::to_integer<int>(bytes_[element]));
  }
  float actual = 0;
  float wanted = 0;
  LoadElements(config_.kv_type, &got[element * element_bytes_], {&actual, 1});
  LoadElements(config_.kv_type, &bytes_[element * element_bytes_], {&wanted, 1});
  return Failure(
      "the cache first differs at element %d (K strides %d, %d, %d; V starts at %d): got %g, want "
      "%g",
      element - (kGuardBytes / element_bytes_), keys_.strides.page_stride,
      keys_.strides.token_stride, keys_.strides.head_stride, values_.offset, actual, wanted);
}

}  // namespace quire::conformance
