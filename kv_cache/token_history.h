// One sequence's tokens, and the digest that its next page extends.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kv_cache/hashes.h"
#include "quire/kv_cache_types.h"

namespace quire {

// The first tokens are closed: digest() stands for them, and only a truncation or an export reads
// them again. The rest are open. Copies share their closed tokens. Not thread-safe.
//
// Closed tokens are kept in a list, so that closing a page writes to memory that was just
// allocated. In one array for each sequence, a large batch misses the TLB at the end of every one.
class TokenHistory {
 public:
  int32_t size() const { return closed_ + static_cast<int32_t>(open_.size()); }
  int32_t closed() const { return closed_; }
  absl::Span<const TokenId> open() const { return open_; }
  const Digest& digest() const { return digest_; }
  std::vector<TokenId> All() const;

  // `root` stands for no tokens. REQUIRES: closed() == 0.
  void SetRoot(const Digest& root) { digest_ = root; }

  void Append(absl::Span<const TokenId> tokens) {
    open_.insert(open_.end(), tokens.begin(), tokens.end());
  }

  // REQUIRES: both positions are open.
  void Move(int32_t from, int32_t to) { open_[to - closed_] = open_[from - closed_]; }

  // Closes the first `count` open tokens, after which `digest` stands for all that are closed.
  void Close(int32_t count, const Digest& digest);

  // Keeps the first `size` tokens. Those that were closed together with one that goes are reopened.
  void Truncate(int32_t size);

 private:
  using Tokens = absl::InlinedVector<TokenId, 16>;

  // What one call of Close closed.
  struct Run {
    ~Run();

    std::shared_ptr<Run> earlier;
    Digest before;
    Tokens tokens;
  };

  int32_t closed_ = 0;
  Tokens open_;
  Digest digest_;
  std::shared_ptr<Run> newest_;
};

}  // namespace quire
