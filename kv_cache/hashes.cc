#include "kv_cache/hashes.h"

#include <bit>
#include <cstring>

namespace quire {
namespace {

static_assert(std::endian::native == std::endian::little, "Both hashes read little-endian words.");

class SipState {
 public:
  explicit SipState(const Digest& key)
      : v0_(key.low ^ 0x736f6d6570736575),
        v1_(key.high ^ 0x646f72616e646f6d ^ 0xee),
        v2_(key.low ^ 0x6c7967656e657261),
        v3_(key.high ^ 0x7465646279746573) {}

  void Absorb(uint64_t word) {
    v3_ ^= word;
    Rounds(2);
    v0_ ^= word;
  }

  Digest Finish() {
    v2_ ^= 0xee;
    const uint64_t low = Squeeze();
    v1_ ^= 0xdd;
    return {.low = low, .high = Squeeze()};
  }

 private:
  void Rounds(int count) {
    for (int round = 0; round < count; ++round) {
      v0_ += v1_;
      v2_ += v3_;
      v1_ = std::rotl(v1_, 13) ^ v0_;
      v3_ = std::rotl(v3_, 16) ^ v2_;
      v0_ = std::rotl(v0_, 32) + v3_;
      v2_ += v1_;
      v1_ = std::rotl(v1_, 17) ^ v2_;
      v3_ = std::rotl(v3_, 21) ^ v0_;
      v2_ = std::rotl(v2_, 32);
    }
  }

  uint64_t Squeeze() {
    Rounds(4);
    return v0_ ^ v1_ ^ v2_ ^ v3_;
  }

  uint64_t v0_, v1_, v2_, v3_;
};

// Takes a word off the front of `bytes`.
template <typename Word>
uint64_t Take(absl::Span<const std::byte>& bytes) {
  Word word = 0;
  std::memcpy(&word, bytes.data(), sizeof(word));
  bytes.remove_prefix(sizeof(word));
  return word;
}

constexpr uint64_t kPrime1 = 0x9e3779b185ebca87;
constexpr uint64_t kPrime2 = 0xc2b2ae3d27d4eb4f;
constexpr uint64_t kPrime3 = 0x165667b19e3779f9;
constexpr uint64_t kPrime4 = 0x85ebca77c2b2ae63;
constexpr uint64_t kPrime5 = 0x27d4eb2f165667c5;
constexpr size_t kStripeBytes = 32;

uint64_t Mix(uint64_t lane, uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

// Takes every whole stripe off `bytes`, in four lanes that the processor runs side by side.
uint64_t TakeStripes(absl::Span<const std::byte>& bytes, uint64_t seed) {
  uint64_t a = seed + kPrime1 + kPrime2, b = seed + kPrime2, c = seed, d = seed - kPrime1;
  absl::Span<const std::byte> rest = bytes;
  while (rest.size() >= kStripeBytes) {
    a = Mix(a, Take<uint64_t>(rest));
    b = Mix(b, Take<uint64_t>(rest));
    c = Mix(c, Take<uint64_t>(rest));
    d = Mix(d, Take<uint64_t>(rest));
  }
  bytes = rest;
  uint64_t hash = std::rotl(a, 1) + std::rotl(b, 7) + std::rotl(c, 12) + std::rotl(d, 18);
  for (const uint64_t lane : {a, b, c, d}) hash = (hash ^ Mix(0, lane)) * kPrime1 + kPrime4;
  return hash;
}

}  // namespace

Digest SipHash128(const Digest& key, const Digest& head, absl::Span<const std::byte> body) {
  SipState state(key);
  state.Absorb(head.low);
  state.Absorb(head.high);
  const uint64_t length = sizeof(head) + body.size();
  while (body.size() >= sizeof(uint64_t)) state.Absorb(Take<uint64_t>(body));
  uint64_t tail = 0;
  if (!body.empty()) std::memcpy(&tail, body.data(), body.size());
  state.Absorb(tail | length << 56);
  return state.Finish();
}

uint64_t Checksum(absl::Span<const std::byte> bytes, uint64_t seed) {
  uint64_t hash = bytes.size();
  hash += bytes.size() >= kStripeBytes ? TakeStripes(bytes, seed) : seed + kPrime5;
  while (bytes.size() >= sizeof(uint64_t)) {
    hash = std::rotl(hash ^ Mix(0, Take<uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  }
  if (bytes.size() >= sizeof(uint32_t)) {
    hash = std::rotl(hash ^ (Take<uint32_t>(bytes) * kPrime1), 23) * kPrime2 + kPrime3;
  }
  while (!bytes.empty()) hash = std::rotl(hash ^ (Take<uint8_t>(bytes) * kPrime5), 11) * kPrime1;
  hash = (hash ^ (hash >> 33)) * kPrime2;
  hash = (hash ^ (hash >> 29)) * kPrime3;
  return hash ^ (hash >> 32);
}

}  // namespace quire
