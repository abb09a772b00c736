#include "bench/harness/workload.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/str_format.h"
#include "backend/kv_format.h"
#include "quire/validation.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Together these keep every size that the harness computes within 63 bits.
constexpr int64_t kMaxHeads = 4096;
constexpr int64_t kMaxDim = 4096;
constexpr int64_t kMaxPageSize = 1 << 20;
constexpr int64_t kMaxPackedPageSize = 4096;  // The host packs whole pages.
constexpr int64_t kMaxEntries = 1 << 16;
constexpr int64_t kMaxSpan = 4096;
constexpr int64_t kMaxTokens = std::numeric_limits<int32_t>::max() / 2;

absl::Status CheckRange(const std::string& field, int64_t value, int64_t min, int64_t max) {
  if (value >= min && value <= max) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d; it must be from %d to %d", field, value, min, max));
}

absl::Status CheckPrefixLevels(const Workload& workload) {
  const AttentionConfig& config = workload.config;
  for (const PrefixLevel& level : workload.prefix_levels) {
    QUIRE_RETURN_IF_ERROR(CheckRange("a shared prefix", level.tokens, 1, kMaxTokens));
    QUIRE_RETURN_IF_ERROR(CheckRange("a prefix level's groups", level.groups, 1, kMaxTokens));
    QUIRE_RETURN_IF_ERROR(
        CheckRange("a prefix level's but", level.but, 0, std::ssize(workload.q_lens)));
    if (config.table_form == PageTableForm::kRagged || level.tokens % config.page_size != 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a shared prefix of %d tokens must be a whole number of pages of a paged "
                          "or latent layout",
                          level.tokens));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLengths(const Workload& workload) {
  if (workload.q_lens.empty() || workload.q_lens.size() != workload.kv_lens.size()) {
    return absl::InvalidArgumentError("q_len and kv_len need one length for each sequence");
  }
  int64_t slots = 0;
  for (size_t s = 0; s < workload.q_lens.size(); ++s) {
    QUIRE_RETURN_IF_ERROR(CheckRange("kv_len", workload.kv_lens[s], 1, kMaxTokens));
    QUIRE_RETURN_IF_ERROR(CheckRange("q_len", workload.q_lens[s], 1, kMaxTokens));
    // New keys must have a place, and not in pages that other sequences read.
    const int32_t old_keys = workload.kv_lens[s] - (workload.append ? workload.q_lens[s] : 0);
    if (old_keys < 0) return absl::InvalidArgumentError("append needs q_len <= kv_len");
    const int64_t shared = KeyRuns(workload, static_cast<int>(s)).back().keys.begin;
    QUIRE_RETURN_IF_ERROR(CheckRange("the shared prefix", shared, 0, old_keys));
    slots += workload.kv_lens[s] + workload.config.page_size;
  }
  QUIRE_RETURN_IF_ERROR(CheckRange("the sum of kv_len, in whole pages,", slots, 1, kMaxTokens));
  return CheckRange("the sum of q_len", QueryTokens(workload), 1, kMaxTokens);
}

absl::Status CheckSparseFields(const Workload& workload) {
  const AttentionConfig& config = workload.config;
  QUIRE_RETURN_IF_ERROR(CheckRange("max_entries", config.selection.max_entries,
                                   IsIndex(config) ? 1 : 0, kMaxEntries));
  QUIRE_RETURN_IF_ERROR(CheckRange("span", config.selection.span, 1, kMaxSpan));
  if (config.kv_format == CacheFormat::kPlain) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(
      CheckRange("page, with a kv_format,", config.page_size, 1, kMaxPackedPageSize));
  if (workload.append) return absl::InvalidArgumentError("append cannot go with a kv_format");
  if (IsIndex(config) && (workload.sinks || workload.soft_cap > 0 || workload.one_call)) {
    return absl::InvalidArgumentError("an indexer takes no sinks, soft_cap or one_call");
  }
  return ValidateConfig(config);
}

// The most keys that one query attends to or, in an indexer, scores.
int64_t MostKeys(const AttentionConfig& config) {
  if (config.selection.max_entries == 0 || IsIndex(config)) return kMaxTokens;
  return int64_t{config.selection.max_entries} * config.selection.span;
}

}  // namespace

absl::Status ValidateWorkload(const Workload& workload) {
  const AttentionConfig& config = workload.config;
  QUIRE_RETURN_IF_ERROR(CheckRange("heads_q", config.query_heads, 1, kMaxHeads));
  QUIRE_RETURN_IF_ERROR(CheckRange("heads_kv", config.kv_heads, 1, config.query_heads));
  if (config.query_heads % config.kv_heads != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "heads_q %d must be a multiple of heads_kv %d", config.query_heads, config.kv_heads));
  }
  QUIRE_RETURN_IF_ERROR(CheckRange("dim_qk", config.key_dim, 1, kMaxDim));
  QUIRE_RETURN_IF_ERROR(
      CheckRange("dim_v", config.value_dim, 1, config.latent ? config.key_dim : kMaxDim));
  QUIRE_RETURN_IF_ERROR(CheckRange("page", config.page_size, 1, kMaxPageSize));
  QUIRE_RETURN_IF_ERROR(CheckRange("window's left", config.window.left, -1, kMaxTokens));
  QUIRE_RETURN_IF_ERROR(CheckRange("window's right", config.window.right, -1, kMaxTokens));
  QUIRE_RETURN_IF_ERROR(CheckSparseFields(workload));
  QUIRE_RETURN_IF_ERROR(CheckPrefixLevels(workload));
  return CheckLengths(workload);
}

KeySpan VisibleKeys(const Workload& workload, int sequence, int query) {
  const int64_t keys = workload.kv_lens[sequence];
  const int64_t position = query + keys - workload.q_lens[sequence];
  const Window window = workload.config.window;
  const int64_t right = workload.config.causal ? 0 : window.right;
  const int64_t end = right < 0 ? keys : std::clamp<int64_t>(position + right + 1, 0, keys);
  return {window.left < 0 ? 0 : std::clamp<int64_t>(position - window.left, 0, end), end};
}

std::vector<KeyRun> KeyRuns(const Workload& workload, int sequence) {
  std::vector<KeyRun> runs;
  int64_t begin = 0;
  for (const PrefixLevel& level : workload.prefix_levels) {
    if (sequence >= std::ssize(workload.kv_lens) - level.but) break;
    runs.push_back({{begin, begin + level.tokens}, {runs.size(), sequence % level.groups}});
    begin += level.tokens;
  }
  runs.push_back({{begin, workload.kv_lens[sequence]}, {workload.prefix_levels.size(), sequence}});
  return runs;
}

std::map<std::pair<int, int>, KeySpan> KeysInUse(const Workload& workload) {
  std::map<std::pair<int, int>, KeySpan> in_use;
  for (int s = 0; s < std::ssize(workload.kv_lens); ++s) {
    const int64_t first_seen = VisibleKeys(workload, s, 0).begin;
    for (const auto& [keys, owner] : KeyRuns(workload, s)) {
      KeySpan& used = in_use.try_emplace(owner, KeySpan{keys.end, keys.end}).first->second;
      used.begin = std::min(used.begin, std::max(keys.begin, first_seen));
    }
  }
  return in_use;
}

int64_t QueryTokens(const Workload& workload) {
  return std::accumulate(workload.q_lens.begin(), workload.q_lens.end(), int64_t{0});
}

double CacheBytesRead(const Workload& workload) {
  int64_t tokens = 0;
  for (const auto& [owner, keys] : KeysInUse(workload)) tokens += keys.end - keys.begin;
  const AttentionConfig& config = workload.config;
  double listed = 0;
  for (size_t s = 0; s < workload.kv_lens.size(); ++s) {
    const double keys = workload.kv_lens[s];
    const double unlisted = std::max(1 - static_cast<double>(MostKeys(config)) / keys, 0.0);
    listed += keys * (1 - std::pow(unlisted, workload.q_lens[s]));
  }
  return std::min<double>(tokens, std::round(listed)) * config.kv_heads *
         FormatOf(config).head_bytes();
}

double BytesMoved(const Workload& workload) {
  const AttentionConfig& config = workload.config;
  const double tokens = QueryTokens(workload);
  if (IsIndex(config)) {
    const double inputs = config.query_heads * (config.key_dim + sizeof(float));
    return CacheBytesRead(workload) +
           tokens * (inputs + config.selection.max_entries * sizeof(int32_t));
  }
  return CacheBytesRead(workload) + tokens * config.query_heads *
                                        (config.key_dim + config.value_dim) *
                                        SizeOf(config.query_type);
}

double Flops(const Workload& workload) {
  int64_t pairs = 0;
  for (int s = 0; s < std::ssize(workload.q_lens); ++s) {
    for (int query = 0; query < workload.q_lens[s]; ++query) {
      const KeySpan keys = VisibleKeys(workload, s, query);
      pairs += std::min(keys.end - keys.begin, MostKeys(workload.config));
    }
  }
  const AttentionConfig& config = workload.config;
  const int dims = config.key_dim + (IsIndex(config) ? 0 : config.value_dim);
  return 2.0 * pairs * config.query_heads * dims;
}

}  // namespace quire
