#include "backend/conformance/key_ranges.h"

#include <algorithm>
#include <limits>

#include "backend/conformance/random.h"

namespace quire::conformance {
namespace {

constexpr int64_t kImagePeriod = 160;

int64_t FloorDiv(int64_t a, int64_t b) { return (a / b) - (a % b < 0 ? 1 : 0); }

// A seeded position in the `index`-th run of `size`.
int64_t PointIn(uint64_t seed, int64_t index, int64_t size) {
  return (index * size) + static_cast<int64_t>(Hash(seed, index) % size);
}

// Each period has one image, of 1 to 100 tokens. Outside it a token is a span of its own.
Bounds SpanAt(uint64_t seed, int64_t p) {
  const int64_t period = FloorDiv(p, kImagePeriod);
  const uint64_t hash = Hash(seed, period);
  const int64_t first = (period * kImagePeriod) + static_cast<int64_t>(hash % 60);
  const Bounds image = {first, first + static_cast<int64_t>((hash >> 8) % 100)};
  return image.contains(p) ? image : Bounds{p, p};
}

Bounds DocumentAt(uint64_t seed, int64_t p, int64_t size) {
  int64_t index = FloorDiv(p, size);
  if (p < PointIn(seed, index, size)) --index;
  return {PointIn(seed, index, size), PointIn(seed, index + 1, size) - 1};
}

// The queries cross the whole sequence and overshoot both ends, in jumps.
Bounds SweepAt(uint64_t seed, const Sequence& sequence, int64_t token, int64_t size) {
  const int64_t at =
      (((2 * token) + 1) * (sequence.kv_len + 200) / (2 * int64_t{sequence.q_len})) - 100;
  return {PointIn(seed, FloorDiv(at, 40), 40), PointIn(seed + 1, FloorDiv(at + size, 70), 70)};
}

// The first queries see nothing and the last ones too, and the rest everything.
Bounds ExtremesAt(const Scenario& scenario, int q_len, int token) {
  const int64_t most = scenario.int64_indices ? std::numeric_limits<int64_t>::max()
                                              : std::numeric_limits<int32_t>::max();
  const int64_t least = -most - 1;
  return {token < q_len - (q_len / 3) ? least : most, token < q_len / 3 ? least : most};
}

}  // namespace

Bounds GivenRange(const Scenario& scenario, int sequence, int token) {
  const Sequence& shape = scenario.sequences[sequence];
  const int64_t p = token + shape.kv_len - shape.q_len;
  const int64_t size = scenario.ranges.size;
  const uint64_t seed = Hash(scenario.seed, scenario.Identity(sequence));
  switch (scenario.ranges.rule) {
    case RangeRule::kNone:
    case RangeRule::kCausal:
      break;
    case RangeRule::kUnmasked:
      return {0, shape.kv_len - 1};
    case RangeRule::kImagesInWindow:
      return {p - size + 1, SpanAt(seed, p).last};
    case RangeRule::kWholeImages:
      return {std::min(SpanAt(seed, p).first, p - size + 1), SpanAt(seed, p).last};
    case RangeRule::kChunks:
      return {FloorDiv(p, size) * size, p};
    case RangeRule::kCausalDocuments:
      return {DocumentAt(seed, p, size).first, p};
    case RangeRule::kDocuments:
      return DocumentAt(seed, p, size);
    case RangeRule::kCompressed:
      // The last query lies half way to the next entry.
      return {0, FloorDiv((shape.kv_len * size) + (size / 2) - shape.q_len + token + 1, size) - 1};
    case RangeRule::kSweep:
      return SweepAt(seed, shape, token, size);
    case RangeRule::kExtremes:
      return ExtremesAt(scenario, shape.q_len, token);
  }
  return {0, p};
}

Bounds SeenKeys(const Scenario& scenario, int sequence, int token) {
  const Sequence& shape = scenario.sequences[sequence];
  const AttentionConfig& config = scenario.config;
  const int64_t p = token + shape.kv_len - shape.q_len;
  Bounds seen = {0, shape.kv_len - 1};
  if (config.selection.slots) return seen;
  if (scenario.has_ranges()) {
    seen = GivenRange(scenario, sequence, token);
  } else {
    if (config.window.left >= 0) seen.first = p - config.window.left;
    if (config.window.right >= 0) seen.last = p + config.window.right;
    if (config.causal) seen.last = p;
  }
  return {std::min<int64_t>(std::max<int64_t>(seen.first, shape.kv_start), shape.kv_len),
          std::clamp<int64_t>(seen.last, -1, shape.kv_len - 1)};
}

}  // namespace quire::conformance
