#include "kv_cache/prefix_hash.h"

#include <bit>
#include <cstring>
#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace quire {
namespace {

static_assert(std::endian::native == std::endian::little, "SipHash reads little-endian words.");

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

Digest RandomKey() {
  std::random_device entropy;
  std::uniform_int_distribution<uint64_t> word;
  return {.low = word(entropy), .high = word(entropy)};
}

template <typename T>
absl::Span<const std::byte> AsBytes(absl::Span<const T> values) {
  return {reinterpret_cast<const std::byte*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace

Digest SipHash128(const Digest& key, const Digest& head, absl::Span<const std::byte> body) {
  SipState state(key);
  state.Absorb(head.low);
  state.Absorb(head.high);
  const uint64_t length = sizeof(head) + body.size();
  for (; body.size() >= sizeof(uint64_t); body.remove_prefix(sizeof(uint64_t))) {
    uint64_t word = 0;
    std::memcpy(&word, body.data(), sizeof(word));
    state.Absorb(word);
  }
  uint64_t tail = 0;
  if (!body.empty()) std::memcpy(&tail, body.data(), body.size());
  state.Absorb(tail | length << 56);
  return state.Finish();
}

PrefixHasher::PrefixHasher() : key_(RandomKey()) {}

Digest PrefixHasher::Root(const PrefixScope& scope) const {
  // Each part has a tag and a length, so no text can pass for another part. No page has the
  // all-zero parent, so no scope can pass for a page.
  const std::string text =
      absl::StrFormat("tenant%d:%ssalt%d:%sadapter%d:%s", scope.tenant.size(), scope.tenant,
                      scope.salt.size(), scope.salt, scope.adapter.size(), scope.adapter);
  return SipHash128(key_, Digest{}, AsBytes(absl::MakeConstSpan(text)));
}

Digest PrefixHasher::Extend(const Digest& parent, absl::Span<const TokenId> tokens) const {
  return SipHash128(key_, parent, AsBytes(tokens));
}

}  // namespace quire
