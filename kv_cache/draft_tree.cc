#include "kv_cache/draft_tree.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

uint64_t Bit(int64_t token) { return uint64_t{1} << token; }

// The word of a token that follows all those before it.
uint64_t ChainWord(int64_t token) { return Bit(token) | (Bit(token) - 1); }

absl::Status CheckTree(size_t entry, absl::Span<const uint64_t> mask) {
  for (int32_t token = 0; token < std::ssize(mask); ++token) {
    const uint64_t ancestors = mask[token] & (Bit(token) - 1);
    const uint64_t parent = ancestors == 0 ? 0 : mask[std::bit_width(ancestors) - 1];
    if (mask[token] != (parent | Bit(token))) {
      return InvalidArgument(
          "entries[%d].tree_mask[%d] is %#x, but must be its own bit and its parent's word, such "
          "as "
          "%#x; put parents before their children",
          entry, token, mask[token], parent | Bit(token));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> JoinTreeMasks(absl::Span<const StepEntry> entries) {
  std::vector<uint64_t> words;
  const auto is_plain = [](const StepEntry& entry) { return entry.tree_mask.empty(); };
  if (std::ranges::all_of(entries, is_plain)) return words;
  for (size_t index = 0; index < entries.size(); ++index) {
    const absl::Span<const TokenId> tokens = entries[index].tokens;
    const absl::Span<const uint64_t> mask = entries[index].tree_mask;
    if (tokens.size() > kMaxTreeTokens) {
      return InvalidArgument(
          "entries[%d].tokens has %d, but an entry of a step with a tree has at most %d; send "
          "fewer drafts, or give a prompt a step of its own",
          index, tokens.size(), kMaxTreeTokens);
    }
    if (!mask.empty() && mask.size() != tokens.size()) {
      return InvalidArgument("entries[%d].tree_mask has %d words for %d tokens; give one each",
                             index, mask.size(), tokens.size());
    }
    QUIRE_RETURN_IF_ERROR(CheckTree(index, mask));
    for (int32_t token = 0; token < std::ssize(tokens); ++token) {
      words.push_back(mask.empty() ? ChainWord(token) : mask[token]);
    }
  }
  return words;
}

absl::Status CheckPath(size_t entry, absl::Span<const int32_t> path,
                       absl::Span<const uint64_t> mask, int32_t tokens) {
  for (int32_t depth = 0; depth < std::ssize(path); ++depth) {
    const int32_t token = path[depth];
    if (token < 0 || token >= tokens) {
      return InvalidArgument("paths[%d][%d] is %d, but the entry's tokens are 0 to %d", entry,
                             depth, token, tokens - 1);
    }
    const bool follows =
        mask.empty() ? token == depth
                     : (mask[token] ^ Bit(token)) == (depth == 0 ? 0 : mask[path[depth - 1]]);
    if (!follows) {
      return InvalidArgument(
          "paths[%d][%d] is %d, which is not %s; give a root, and then a child of each in turn",
          entry, depth, token, depth == 0 ? "a root" : "a child of the token before it");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckKeepCount(size_t entry, int32_t count, absl::Span<const uint64_t> mask,
                            int32_t tokens) {
  if (count < 0 || count > tokens) {
    return InvalidArgument("keep_counts[%d] is %d, but must be from 0 to the entry's %d tokens",
                           entry, count, tokens);
  }
  if (count > 0 && !mask.empty() && mask[count - 1] != ChainWord(count - 1)) {
    return InvalidArgument(
        "entry %d would keep %d tokens that lie on different branches of its tree; commit paths",
        entry, count);
  }
  return absl::OkStatus();
}

std::vector<int32_t> MoveRounds(absl::Span<const int32_t> path) {
  std::vector<int32_t> rounds(path.size(), 0);
  for (int32_t place = 0; place < std::ssize(path); ++place) {
    const int32_t left = path[place];
    if (left != place && left < std::ssize(path)) rounds[left] = rounds[place] + 1;
  }
  return rounds;
}

}  // namespace quire
