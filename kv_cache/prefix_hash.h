// Names a page by everything that its contents depend on.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "quire/kv_cache_types.h"

namespace quire {

struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  friend bool operator==(const Digest&, const Digest&) = default;

  struct Hash {
    size_t operator()(const Digest& digest) const { return digest.low; }
  };
};

// SipHash-2-4 with its 128-bit output (Aumasson and Bernstein), over `head` and then `body`. It is
// a cryptographic function: without the key, nobody can construct two inputs with one digest.
Digest SipHash128(const Digest& key, const Digest& head, absl::Span<const std::byte> body);

// Chains digests along a sequence, under a random key that never leaves the process.
class PrefixHasher {
 public:
  PrefixHasher();

  // Stands for the empty prefix within `scope`.
  Digest Root(const PrefixScope& scope) const;

  // Stands for the prefix `parent` followed by `tokens`.
  Digest Extend(const Digest& parent, absl::Span<const TokenId> tokens) const;

 private:
  Digest key_;
};

}  // namespace quire
