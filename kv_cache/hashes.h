// The two hash functions of the cache: one names pages, and the other guards stored bytes.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"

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

// XXH64 (Collet), for what is stored: it needs no key, and catches accidents but not forgery.
uint64_t Checksum(absl::Span<const std::byte> bytes, uint64_t seed = 0);

// The bytes of a contiguous container.
template <typename Values>
absl::Span<const std::byte> AsBytes(const Values& values) {
  return {reinterpret_cast<const std::byte*>(values.data()),
          values.size() * sizeof(*values.data())};
}

}  // namespace quire
