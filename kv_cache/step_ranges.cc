#include "kv_cache/step_ranges.h"

#include <algorithm>
#include <cstddef>
#include <iterator>

#include "util/errors.h"

namespace quire {
namespace {

bool HasSpans(const StepEntry& entry) { return !entry.spans.empty(); }

}  // namespace

absl::Status CheckTreeWithoutRanges(const CacheOptions& options,
                                    absl::Span<const StepEntry> entries) {
  if (std::ranges::any_of(entries, HasSpans)) {
    return InvalidArgument("the step has a tree_mask and spans; give each a step of its own");
  }
  for (size_t index = 0; index < options.groups.size(); ++index) {
    if (options.groups[index].chunk == 0) continue;
    return InvalidArgument("the step has a tree_mask, but groups[%d].chunk is %d; draft a chain",
                           index, options.groups[index].chunk);
  }
  return absl::OkStatus();
}

absl::Status CheckSpans(const CacheOptions& options, const StepEntry& entry, int32_t length) {
  if (std::ranges::none_of(options.groups, &LayerGroup::sees_spans)) {
    return InvalidArgument("spans is not empty, but no group has sees_spans; set it, or drop them");
  }
  const int64_t step_end = length + std::ssize(entry.tokens);
  int64_t previous_end = 0;
  for (size_t index = 0; index < entry.spans.size(); ++index) {
    const TokenSpan& span = entry.spans[index];
    const int64_t end = int64_t{span.position} + span.length;
    if (span.position < previous_end || span.length < 1 || end <= length || end > step_end) {
      return InvalidArgument(
          "spans[%d] has position %d and length %d; spans must be in order, disjoint and not "
          "empty, "
          "and end among the entry's tokens, which are at %d to %d",
          index, span.position, span.length, length, step_end - 1);
    }
    previous_end = end;
    for (int32_t position = std::max(span.position, length);
         options.share_prefixes && position < end; ++position) {
      const TokenId token = entry.tokens[position - length];
      if (std::ranges::count(options.placeholder_ids, token) > 0) continue;
      return InvalidArgument(
          "spans[%d] holds token %d, which would be shared as if it saw no later one; add it to "
          "placeholder_ids",
          index, token);
    }
  }
  return absl::OkStatus();
}

std::vector<int32_t> KeyRangesOf(const LayerGroup& group, absl::Span<const StepEntry> entries,
                                 absl::Span<const int32_t> kv_lens) {
  if (group.chunk == 0 && !(group.sees_spans && std::ranges::any_of(entries, HasSpans))) return {};
  const int32_t left = group.config.window.left;
  std::vector<int32_t> firsts;
  std::vector<int32_t> lasts;
  for (size_t index = 0; index < entries.size(); ++index) {
    absl::Span<const TokenSpan> spans;
    if (group.sees_spans) spans = entries[index].spans;
    const int32_t end = kv_lens[index];
    for (auto p = static_cast<int32_t>(end - entries[index].tokens.size()); p < end; ++p) {
      if (!spans.empty() && p == spans[0].position + spans[0].length) spans.remove_prefix(1);
      const bool in_span = !spans.empty() && p >= spans[0].position;
      firsts.push_back(
          std::max(left < 0 ? 0 : p - left, group.chunk == 0 ? 0 : p - p % group.chunk));
      lasts.push_back(in_span ? spans[0].position + spans[0].length - 1 : p);
    }
  }
  firsts.insert(firsts.end(), lasts.begin(), lasts.end());
  return firsts;
}

}  // namespace quire
