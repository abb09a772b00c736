#include "backend/conformance/scenario.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/str_format.h"
#include "backend/conformance/key_ranges.h"
#include "backend/conformance/random.h"
#include "backend/kv_format.h"
#include "quire/dtype.h"

namespace quire::conformance {
namespace {

constexpr int kSequencesShown = 8;

template <typename Enum>
const char* NameOf(Enum value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<int>(value)];
}

std::string SparseWords(const Scenario& s) {
  std::string words;
  const auto add = [&](bool present, const std::string& word) {
    if (present) words += " " + word;
  };
  const SelectionShape& shape = s.config.selection;
  add(s.config.kv_format != CacheFormat::kPlain, CacheFormatName(s.config.kv_format));
  add(s.free_scales, "free-scales");
  add(s.has_ranges(),
      absl::StrFormat("ranges(%s,%d)",
                      NameOf(s.ranges.rule, {"", "causal", "unmasked", "images-in-window",
                                             "whole-images", "chunks", "causal-documents",
                                             "documents", "compressed", "sweep", "extremes"}),
                      s.ranges.size));
  add(IsIndex(s.config),
      absl::StrFormat("top(%d,%s)", shape.max_entries,
                      NameOf(s.index_scores, {"exact", "negative", "random", "equal", "zero",
                                              "three-levels", "ascending", "descending", "sawtooth",
                                              "close", "far-apart", "not-finite"})));
  add(s.has_lists(), absl::StrFormat("lists(%d %s %s by %d)", shape.max_entries,
                                     NameOf(s.lists.form, {"rough", "shuffled", "ascending"}),
                                     shape.slots ? "slots" : "positions", shape.span));
  add(shape.max_extra_entries > 0,
      absl::StrFormat("extra(%d, pages of %d)", shape.max_extra_entries, s.lists.extra_page_size));
  add(s.lists.shared, "shared-lists");
  add(s.lists.counts != Sharing::kNone,
      NameOf(s.lists.counts, {"", "counts-by-sequence", "counts"}));
  add(s.lists.max_scores, "max_scores");
  add(s.lists.lse_omits_sinks, "lse_omits_sinks");
  return words;
}

std::string OptionWords(const Scenario& s) {
  std::string words = SparseWords(s);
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
  add(s.output_scale > 0, absl::StrFormat("output_scale=%g", s.output_scale));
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

bool Scenario::has_lists() const { return config.selection.max_entries > 0 && !IsIndex(config); }

int64_t Scenario::MostKeys(int sequence) const {
  const SelectionShape& shape = config.selection;
  const Sequence& lengths = sequences[sequence];
  if (has_lists()) return (int64_t{shape.max_entries} * shape.span) + shape.max_extra_entries;
  if (!has_ranges()) return lengths.kv_len;
  int64_t most = 0;
  for (int token = 0; token < lengths.q_len; ++token) {
    most = std::max(most, SeenKeys(*this, sequence, token).size());
  }
  return most;
}

Scenario Scenario::Extra() const {
  const int length = config.selection.max_extra_entries + 22;
  Scenario extra = {.config = config,
                    .seed = Hash(seed),
                    .fp8_scales = fp8_scales,
                    .lists = lists,
                    .fp8_gain = 1.25,
                    .free_scales = free_scales,
                    .row_layout = row_layout,
                    .poison = poison};
  extra.config.selection = {.max_entries = config.selection.max_extra_entries, .slots = true};
  extra.config.page_size = lists.extra_page_size;
  extra.config.window = {};
  if (config.table_form != PageTableForm::kRagged) extra.config.table_form = PageTableForm::kTable;
  // Its strides are not those of the first cache, and its size does not change from step to step.
  if (cache_layout == CacheLayout::kTokenMajor) extra.cache_layout = CacheLayout::kInterleaved;
  extra.capacity.pages = (size() * ((length / lists.extra_page_size) + 1)) + 2;
  for (int s = 0; s < size(); ++s) {
    // Some tokens have keys in only one of the two.
    extra.sequences.push_back({.q_len = sequences[s].q_len,
                               .kv_len = length,
                               .identity = Identity(s) * 2,
                               .first_token = sequences[s].first_token});
  }
  return extra;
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
  for (int s = 0; s < size(); ++s) {
    // A list's keys are gathered anew for each token.
    const int64_t heads = config.query_heads + (has_lists() ? kRowsPerLayout * config.kv_heads : 0);
    pairs += (sequences[s].q_len * heads * MostKeys(s)) +
             (kRowsPerLayout * config.kv_heads * sequences[s].kv_len);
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

AttentionConfig Latent(int query_heads, int key_dim, int value_dim, DType type) {
  AttentionConfig config = Latent(query_heads, type);
  config.key_dim = key_dim;
  config.value_dim = value_dim;
  return config;
}

AttentionConfig Packed(int query_heads, CacheFormat format, DType type) {
  const PackedFormat& packed = *FindPackedFormat(format);
  AttentionConfig config =
      WithFp8(Latent(query_heads, packed.key.elements(), packed.value_dim, type));
  config.kv_format = format;
  return config;
}

AttentionConfig Indexer(int heads, int k) {
  return Selecting(Packed(heads, CacheFormat::kIndex132), {.max_entries = k});
}

AttentionConfig WithFp8(AttentionConfig config) {
  config.kv_type = DType::kFloat8E4M3;
  return config;
}

AttentionConfig Selecting(AttentionConfig config, const SelectionShape& selection) {
  config.selection = selection;
  return config;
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
