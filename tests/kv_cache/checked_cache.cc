#include "tests/kv_cache/checked_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int kDim = 64;
constexpr uint16_t kOne = 0x3f80;  // In bfloat16.

// Bit d of a token's word is element d of its value.
std::vector<uint64_t> ValueBits(const std::string& salt, const Tokens& tokens, int32_t layer) {
  uint64_t state = std::hash<std::string>()(absl::StrCat(layer, "/", salt));
  std::vector<uint64_t> bits;
  for (const TokenId token : tokens) {
    state = (state + token) * 0x9e3779b97f4a7c15;
    state ^= state >> 29;
    bits.push_back(state);
  }
  return bits;
}

}  // namespace

Tokens Count(TokenId first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

LayerGroup TestGroup(std::vector<int32_t> layers, int32_t pages, int32_t window_left,
                     int32_t page_size) {
  return {.config = {.query_heads = 1,
                     .kv_heads = 1,
                     .key_dim = kDim,
                     .value_dim = kDim,
                     .page_size = page_size,
                     .window = {.left = window_left}},
          .layers = std::move(layers),
          .num_pages = pages};
}

CacheOptions TestOptions(std::vector<LayerGroup> groups) {
  return {.groups = std::move(groups),
          .max_sequences = 8,
          .max_sequence_length = 1024,
          .max_step_tokens = 1024,
          .max_open_steps = 3,
          .share_prefixes = true};
}

CheckedCache::CheckedCache(AttentionBackend& backend, CacheOptions options, Stream stream)
    : device_(backend.device()),
      stream_(stream),
      cache_(PagedKvCache::Create(backend, std::move(options)).value()) {}

absl::StatusOr<Admission> CheckedCache::Admit(const Tokens& prompt, const AdmitOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(const Admission admission, cache_->Admit(prompt, options));
  sequences_[admission.sequence] = {std::string(options.scope.salt),
                                    {prompt.begin(), prompt.begin() + admission.cached_tokens}};
  return admission;
}

absl::StatusOr<SequenceId> CheckedCache::Fork(SequenceId sequence) {
  QUIRE_ASSIGN_OR_RETURN(const SequenceId child, cache_->Fork(sequence));
  sequences_[child] = sequences_.at(sequence);
  return child;
}

absl::Status CheckedCache::Truncate(SequenceId sequence, int32_t length) {
  QUIRE_RETURN_IF_ERROR(cache_->Truncate(sequence, length));
  sequences_.at(sequence).tokens.resize(length);
  return absl::OkStatus();
}

absl::StatusOr<StepId> CheckedCache::BeginStep(const std::vector<Append>& appends) {
  std::vector<Append> scratch = appends;
  std::vector<StepEntry> entries;
  entries.reserve(scratch.size());
  for (const Append& append : scratch) entries.push_back({append.sequence, append.tokens});
  QUIRE_ASSIGN_OR_RETURN(const StepId step, cache_->BeginStep(entries, stream_));
  // The cache must have taken its own copies.
  for (Append& append : scratch) std::ranges::fill(append.tokens, -1);
  std::ranges::fill(entries, StepEntry{});
  steps_[step] = appends;
  return step;
}

void CheckedCache::Attend(StepId step, int32_t layer) {
  const int32_t left = cache_->layer_config(layer).window.left;
  Call call = {.where = absl::StrCat("step ", static_cast<uint64_t>(step), ", layer ", layer)};
  std::vector<uint16_t> values;
  for (const Append& append : steps_.at(step)) {
    const Sequence& sequence = sequences_.at(append.sequence);
    Tokens all = sequence.tokens;
    all.insert(all.end(), append.tokens.begin(), append.tokens.end());
    const std::vector<uint64_t> bits = ValueBits(sequence.salt, all, layer);
    for (int64_t position = std::ssize(sequence.tokens); position < std::ssize(all); ++position) {
      const int64_t first = left < 0 ? 0 : std::max<int64_t>(position - left, 0);
      const uint64_t* visible = bits.data() + first;
      const int64_t count = position - first + 1;
      for (int d = 0; d < kDim; ++d) {
        values.push_back((bits[position] >> d & 1) * kOne);
        uint64_t ones = 0;
        for (int64_t key = 0; key < count; ++key) ones += visible[key] >> d & 1;
        call.expected.push_back(static_cast<float>(ones) / count);
      }
    }
  }

  const size_t size = values.size();
  call.host.resize(3 * size);
  std::ranges::copy(values, call.host.begin() + size);
  call.device = device_.Allocate(3 * size * sizeof(uint16_t)).value();
  auto* data = reinterpret_cast<uint16_t*>(call.device.get());
  ASSERT_TRUE(device_.Copy(data, call.host.data(), 3 * size * sizeof(uint16_t), stream_).ok());
  const InputRows zeros = DenseRows<const void>(data, 1, kDim);
  const AttendArgs args = {
      .query = zeros,
      .output = DenseRows<void>(data + 2 * size, 1, kDim),
      .append = {.keys = zeros, .values = DenseRows<const void>(data + size, 1, kDim)}};
  EXPECT_EQ(cache_->Attend(step, layer, args, stream_), absl::OkStatus());
  unchecked_.push_back(std::move(call));
}

absl::Status CheckedCache::Commit(StepId step, const std::vector<int32_t>& keep_counts) {
  QUIRE_RETURN_IF_ERROR(cache_->Commit(step, keep_counts));
  for (size_t index = 0; index < steps_.at(step).size(); ++index) {
    Append& append = steps_.at(step)[index];
    if (!keep_counts.empty()) append.tokens.resize(keep_counts[index]);
    Tokens& tokens = sequences_.at(append.sequence).tokens;
    tokens.insert(tokens.end(), append.tokens.begin(), append.tokens.end());
  }
  return absl::OkStatus();
}

absl::Status CheckedCache::Step(const std::vector<Append>& appends,
                                const std::vector<int32_t>& keep) {
  QUIRE_ASSIGN_OR_RETURN(const StepId step, BeginStep(appends));
  for (int32_t layer = 0; layer < cache_->num_layers(); ++layer) Attend(step, layer);
  return Commit(step, keep);
}

SequenceId CheckedCache::Prefill(const Tokens& prompt, const AdmitOptions& options) {
  const auto [sequence, cached] = Admit(prompt, options).value();
  EXPECT_EQ(Step({{sequence, {prompt.begin() + cached, prompt.end()}}}), absl::OkStatus());
  return sequence;
}

void CheckedCache::CheckOutputs() {
  for (Call& call : unchecked_) {
    const size_t bytes = call.host.size() * sizeof(uint16_t);
    ASSERT_TRUE(device_.Copy(call.host.data(), call.device.get(), bytes, stream_).ok());
  }
  ASSERT_EQ(device_.Synchronize(stream_), absl::OkStatus());
  for (const Call& call : std::exchange(unchecked_, {})) {
    const uint16_t* output = call.host.data() + 2 * call.expected.size();
    for (size_t index = 0; index < call.expected.size(); ++index) {
      // One bfloat16 step below 1.
      ASSERT_NEAR(std::bit_cast<float>(uint32_t{output[index]} << 16), call.expected[index], 0.004)
          << call.where << ", token " << index / kDim;
    }
  }
}

}  // namespace quire
