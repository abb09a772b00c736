// One request of a workload, and the tokens that stand in for its text.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "quire/kv_cache_types.h"

namespace quire::load {

// The tokens that one of a Mooncake trace's hash ids stands for, and the longest run.
inline constexpr int32_t kBlockTokens = 512;

// Of a prompt, and of an output. Their sum fits 32 bits.
inline constexpr int32_t kMaxRequestTokens = 1'000'000'000;

// Traces hold no text, so a block of a shared prompt repeats one token that names the block, and
// everything else repeats one that names the request. No two of these ids are equal.
// They lie above every vocabulary, so that none is a model's placeholder for an image.
inline constexpr size_t kFirstToken = 1 << 24;
constexpr TokenId BlockToken(size_t block) { return static_cast<TokenId>(kFirstToken + 2 * block); }
constexpr TokenId OwnToken(size_t request) { return BlockToken(request) + 1; }

struct Request {
  double arrival = 0;  // Seconds after the workload's first request.
  int32_t input_tokens = 0;
  int32_t output_tokens = 0;
  int32_t shared_tokens = 0;         // The part of the prompt that `blocks` covers.
  std::vector<TokenId> blocks = {};  // One for each block_tokens.
  int32_t block_tokens = kBlockTokens;
  TokenId own_token = 0;

  // The tokens that attention sees. The last output token is never fed back.
  int32_t length() const { return input_tokens + std::max(output_tokens - 1, 0); }

  TokenId TokenAt(int32_t position) const {
    return position < shared_tokens ? blocks[position / block_tokens] : own_token;
  }

  // How many positions from `position` on, before `end`, have the same token and lie between the
  // same two multiples of kBlockTokens.
  int32_t RunLength(int32_t position, int32_t end) const {
    const int32_t count = std::min(end - position, kBlockTokens - position % kBlockTokens);
    if (position >= shared_tokens) return count;
    return std::min({count, shared_tokens - position, block_tokens - position % block_tokens});
  }

  // Appends the tokens at positions [begin, end).
  void AppendTokens(int32_t begin, int32_t end, std::vector<TokenId>& tokens) const {
    while (begin < end) {
      const int32_t count = RunLength(begin, end);
      tokens.insert(tokens.end(), count, TokenAt(begin));
      begin += count;
    }
  }

  friend bool operator==(const Request&, const Request&) = default;
};

}  // namespace quire::load
