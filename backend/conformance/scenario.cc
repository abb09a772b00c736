#include "backend/conformance/scenario.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "backend/conformance/random.h"
#include "quire/dtype.h"

namespace quire::conformance {
namespace {

constexpr int kSequencesShown = 8;

template <typename Enum>
const char* NameOf(Enum value, const std::array<const char*, 4>& names) {
  return names[static_cast<int>(value)];
}

std::string OptionWords(const Scenario& s) {
  std::string words;
  const auto add = [&](bool present, const std::string& word) {
    if (present) words += " " + word;
  };
  const Window& window = s.config.window;
  add(!s.config.causal, "non-causal");
  add(window != Window{}, absl::StrFormat("window(%d,%d)", window.left, window.right));
  add(s.config.batch_invariant, "invariant");
  add(s.soft_cap > 0, absl::StrFormat("cap=%g", s.soft_cap));
  add(s.sinks, "sinks");
  add(s.alibi != Sharing::kNone, "alibi");
  add(s.tree_mask, "tree");
  add(s.append, "append");
  add(s.one_call, "AttendOnce");
  add(!s.lse, "no-lse");
  add(s.shard.world_size > 1,
      absl::StrFormat("shard(%d/%d by %d)", s.shard.rank, s.shard.world_size, s.shard.interleave));
  add(s.cache_layout != CacheLayout{},
      NameOf(s.cache_layout, {"", "head-major-cache", "interleaved-cache", "heads-outermost"}));
  add(s.row_layout != RowLayout{},
      NameOf(s.row_layout, {"", "sliced-rows", "head-major-rows", "sequence-stride"}));
  add(s.query_index != QueryIndex{},
      NameOf(s.query_index, {"", "no-q_offsets", "q_lens", "q_offsets+q_lens"}));
  add(s.separate_rope, "rope-apart");
  add(s.int64_indices, "int64");
  add(s.indirect_rows, "rows");
  add(s.holds_slots, "slots");
  add(s.omit_kv_lens, "no-kv_lens");
  add(s.kv_len_offset != 0, "kv_len_offset");
  add(s.kv_splits > 0, absl::StrFormat("splits=%d", s.kv_splits));
  if (const std::optional<BatchLimits>& limits = s.limits) {
    words += absl::StrFormat(" limits(%d,%d,%d,%d)", limits->max_sequences, limits->max_tokens,
                             limits->max_query_len, limits->max_kv_len);
  }
  return words;
}

}  // namespace

std::optional<int> Sequence::PrefixAt(int64_t position) const {
  if (position < prefix_len) return prefix;
  for (const InnerPrefix& inner : inner_prefixes) {
    if (position < inner.end) return inner.name;
  }
  return std::nullopt;
}

int Scenario::LongestQuery() const {
  int longest = 0;
  for (const Sequence& sequence : sequences) longest = std::max(longest, sequence.q_len);
  return longest;
}

std::vector<int> Scenario::HeldPositions(int sequence) const {
  std::vector<int> positions;
  for (int position = 0; position < sequences[sequence].kv_len; ++position) {
    if (position / shard.interleave % shard.world_size == shard.rank) positions.push_back(position);
  }
  return positions;
}

int64_t Scenario::Work() const {
  // Laying out a key costs about as much as this many rows do in attending to it.
  constexpr int64_t kRowsPerLayout = 8;
  int64_t pairs = 0;
  for (const Sequence& sequence : sequences) {
    const int64_t rows = int64_t{sequence.q_len} * config.query_heads;
    pairs += (rows + (kRowsPerLayout * config.kv_heads)) * sequence.kv_len;
  }
  return pairs * (config.key_dim + config.value_dim);
}

std::string Scenario::ToString() const {
  std::string text = absl::StrFormat(
      "heads %d/%d dim %d/%d %s over %s, %s of %d,%s; %d sequences (q:kv)", config.query_heads,
      config.kv_heads, config.key_dim, config.value_dim, DTypeName(config.query_type),
      DTypeName(config.kv_type), NameOf(config.table_form, {"table", "csr", "pointers", "ragged"}),
      config.page_size, OptionWords(*this), size());
  for (int s = 0; s < std::min(size(), kSequencesShown); ++s) {
    const Sequence& sequence = sequences[s];
    absl::StrAppendFormat(&text, " %d:%d", sequence.q_len, sequence.kv_len);
    if (sequence.kv_start > 0) absl::StrAppendFormat(&text, "(from %d)", sequence.kv_start);
    if (sequence.prefix_len > 0) absl::StrAppendFormat(&text, "(shares %d)", sequence.prefix_len);
    for (const InnerPrefix& inner : sequence.inner_prefixes) {
      if (inner.end > 0) absl::StrAppendFormat(&text, "(#%d to %d)", inner.name, inner.end);
    }
    if (sequence.refused) text += "(spoilt)";
  }
  return text;
}

AttentionConfig Gqa(int query_heads, int kv_heads, int dim, DType type) {
  return {.query_heads = query_heads,
          .kv_heads = kv_heads,
          .key_dim = dim,
          .value_dim = dim,
          .query_type = type,
          .kv_type = type};
}

AttentionConfig Latent(int query_heads, DType type) {
  return {.query_heads = query_heads,
          .kv_heads = 1,
          .key_dim = 576,
          .value_dim = 512,
          .latent = true,
          .query_type = type,
          .kv_type = type,
          .page_size = 64};
}

std::vector<Sequence> Uniform(int q_len, const std::vector<int>& kv_lens) {
  std::vector<Sequence> sequences;
  sequences.reserve(kv_lens.size());
  for (const int kv_len : kv_lens) sequences.push_back({q_len, kv_len});
  return sequences;
}

std::vector<Sequence> Crowd(int count, int longest_query, int longest_context) {
  Random random(count);
  std::vector<Sequence> sequences(count);
  for (Sequence& sequence : sequences) {
    sequence.q_len = random.Between(1, longest_query);
    sequence.kv_len = sequence.q_len + random.Between(0, longest_context);
  }
  return sequences;
}

}  // namespace quire::conformance
