#include "tests/kv_cache/checked_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kv_cache/hashes.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int kDim = 64;
constexpr uint16_t kOne = 0x3f80;  // In bfloat16.

constexpr size_t kPieceBytes = 1001;

// Bit d of a token's word is element d of its value. A stored export depends on these words.
uint64_t NextWord(uint64_t previous, TokenId token) {
  const uint64_t word = (previous + token) * 0x9e3779b97f4a7c15;
  return word ^ word >> 29;
}

// Adds the mean of the values that the last of `line` sees. Its first word is no token's.
void AddMean(const Words& line, int32_t window_left, std::vector<float>& means) {
  const int64_t keys = std::ssize(line) - 1;
  const int64_t count = window_left < 0 ? keys : std::min<int64_t>(keys, window_left + 1);
  const uint64_t* visible = line.data() + line.size() - count;
  for (int d = 0; d < kDim; ++d) {
    uint64_t ones = 0;
    for (int64_t key = 0; key < count; ++key) ones += visible[key] >> d & 1;
    means.push_back(static_cast<float>(ones) / count);
  }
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

CacheOptions TestOptions(std::vector<LayerGroup> groups, int32_t host_pages) {
  size_t host_bytes = 0;
  for (const LayerGroup& group : groups) host_bytes += host_pages * PageBytes(group);
  return {.groups = std::move(groups),
          .max_sequences = 8,
          .max_sequence_length = 1024,
          .max_step_tokens = 1024,
          .max_open_steps = 3,
          .share_prefixes = true,
          .host_bytes = host_bytes};
}

std::string ReadAll(SequenceExport& out) {
  std::string bytes;
  std::vector<std::byte> piece(kPieceBytes);
  while (const size_t count = out.Read(absl::MakeSpan(piece)).value()) {
    bytes.append(reinterpret_cast<const char*>(piece.data()), count);
  }
  EXPECT_EQ(bytes.size(), out.total_bytes());
  return bytes;
}

absl::StatusOr<Admission> WriteAll(SequenceImport& in, std::string_view bytes) {
  for (size_t first = 0; first < bytes.size(); first += kPieceBytes) {
    QUIRE_RETURN_IF_ERROR(in.Write(AsBytes(bytes.substr(first, kPieceBytes))));
  }
  return in.Finish();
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
  for (const Append& append : scratch) {
    entries.push_back({append.sequence, append.tokens, append.tree_mask});
  }
  QUIRE_ASSIGN_OR_RETURN(const StepId step, cache_->BeginStep(entries, stream_));
  // The cache must have taken its own copies.
  for (Append& append : scratch) {
    std::ranges::fill(append.tokens, -1);
    std::ranges::fill(append.tree_mask, 0);
  }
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
    Words line = {Checksum(AsBytes(sequence.salt), layer)};
    for (const TokenId token : sequence.tokens) line.push_back(NextWord(line.back(), token));
    for (size_t index = 0; index < append.tokens.size(); ++index) {
      if (!append.tree_mask.empty()) {
        line.resize(1 + sequence.tokens.size());
        for (size_t earlier = 0; earlier < index; ++earlier) {
          if ((append.tree_mask[index] >> earlier & 1) == 0) continue;
          line.push_back(NextWord(line.back(), append.tokens[earlier]));
        }
      }
      line.push_back(NextWord(line.back(), append.tokens[index]));
      for (int d = 0; d < kDim; ++d) values.push_back((line.back() >> d & 1) * kOne);
      AddMean(line, left, call.expected);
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

void CheckedCache::AttendAll(StepId step) {
  for (const LayerGroup& group : cache_->options().groups) {
    for (const int32_t layer : group.layers) Attend(step, layer);
  }
}

absl::StatusOr<CheckedCache::Exported> CheckedCache::Export(SequenceId sequence) {
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<SequenceExport> out, cache_->Export(sequence));
  return Exported{sequences_.at(sequence), ReadAll(*out)};
}

absl::StatusOr<SequenceId> CheckedCache::Import(const Exported& exported,
                                                const ImportOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(const Admission made, WriteAll(*cache_->Import(options), exported.bytes));
  EXPECT_EQ(made.cached_tokens, std::ssize(exported.sequence.tokens));
  sequences_[made.sequence] = exported.sequence;
  return made.sequence;
}

absl::Status CheckedCache::CommitPaths(StepId step,
                                       const std::vector<std::vector<int32_t>>& paths) {
  const std::vector<absl::Span<const int32_t>> spans(paths.begin(), paths.end());
  QUIRE_RETURN_IF_ERROR(cache_->CommitPaths(step, spans));
  for (size_t index = 0; index < paths.size(); ++index) {
    const Append& append = steps_.at(step)[index];
    Tokens& tokens = sequences_.at(append.sequence).tokens;
    for (const int32_t kept : paths[index]) tokens.push_back(append.tokens[kept]);
  }
  return absl::OkStatus();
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
  AttendAll(step);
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
