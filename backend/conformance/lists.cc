#include "backend/conformance/lists.h"

#include <algorithm>
#include <array>
#include <limits>

#include "backend/conformance/random.h"

namespace quire::conformance {
namespace {

constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
constexpr int32_t kLeast = std::numeric_limits<int32_t>::min();
constexpr int64_t kPrime = 1'000'003;  // Above any length, so that its multiples permute the keys.

int32_t CountOf(uint64_t turn, uint64_t seed, int32_t most) {
  const auto some = static_cast<int32_t>(seed % (most + 1));
  const std::array counts = {some,     most,  1,  some & ~63, most + 5, 0,
                             some | 1, kMost, -3, most - 1,   some};
  return counts[turn % counts.size()];
}

}  // namespace

KeyList::KeyList(const Scenario& scenario, int sequence, int token, int kv_head)
    : scenario_(&scenario),
      shape_(scenario.config.selection),
      kv_len_(scenario.sequences[sequence].kv_len),
      seen_(SeenKeys(scenario, sequence, token)),
      count_(shape_.max_entries) {
  if (seen_.size() > 0) blocks_ = {seen_.first / shape_.span, seen_.last / shape_.span};
  const int identity = scenario.Identity(sequence);
  const int prompt_token = scenario.sequences[sequence].first_token + token;
  const int head = scenario.lists.shared ? 0 : kv_head;
  turn_ = identity + prompt_token + head;
  seed_ = Hash(scenario.seed, identity, prompt_token, head);
  if (scenario.lists.counts == Sharing::kSeparate) {
    count_ = CountOf(turn_, Hash(seed_), shape_.max_entries);
  } else if (scenario.lists.counts == Sharing::kShared) {
    count_ = CountOf(identity, Hash(scenario.seed, identity), shape_.max_entries);
  }
}

int KeyList::Length() const { return std::clamp(count_, 0, shape_.max_entries); }

int32_t KeyList::CleanEntry(int index) const {
  const int64_t blocks = blocks_.size();
  if (index >= blocks) return -1;
  const auto shift = static_cast<int64_t>(seed_ % blocks);
  if (scenario_->lists.form != ListForm::kAscending) {
    return static_cast<int32_t>(blocks_.first + (((index * kPrime) + shift) % blocks));
  }
  const int64_t chosen = std::min<int64_t>(blocks, shape_.max_entries);
  return static_cast<int32_t>(blocks_.first + (((index * blocks) + shift) / chosen));
}

// Whole tiles of a list may be empty: all, all but one, the first ones, or every other.
bool KeyList::IsBlank(int index) const {
  switch (turn_ % 8) {
    case 1:
      return index < shape_.max_entries * 3 / 4;
    case 3:
      return true;
    case 4:
      return index / 64 % 2 == 1;
    case 6:
      return index != static_cast<int>(seed_ % shape_.max_entries);
    default:
      return false;
  }
}

int32_t KeyList::RoughEntry(int index) const {
  if (IsBlank(index)) return -1;
  const uint64_t hash = Hash(seed_ + index);
  const uint64_t choice = hash >> 8;
  const int64_t span = shape_.span;
  const auto beyond = static_cast<int32_t>((kv_len_ + span - 1) / span);
  const uint64_t kind = hash % 16;
  if (kind < 2) return -1;
  if (kind == 2) {
    // Times a span or a stride, the powers of two wrap round to small numbers.
    const std::array wild = {beyond, beyond + 1, beyond + 70, kMost,
                             kLeast, -2,         1 << 30,     (1 << 25) + 1};
    return wild[choice % wild.size()];
  }
  if (kind == 3 || blocks_.size() == 0) return static_cast<int32_t>(choice % (beyond + 1));
  if (kind == 4) {
    const std::array edges = {blocks_.first - 1, blocks_.first, blocks_.last, blocks_.last + 1};
    return static_cast<int32_t>(edges[choice % edges.size()]);
  }
  // The fifth kind repeats an earlier entry.
  return CleanEntry(static_cast<int>((kind == 5 ? index / 2 : index) % blocks_.size()));
}

int32_t KeyList::Entry(int index) const {
  return scenario_->lists.form == ListForm::kRough ? RoughEntry(index) : CleanEntry(index);
}

std::vector<int> KeyList::Keys() const {
  std::vector<int> keys;
  for (int index = 0; index < Length(); ++index) {
    const int64_t first = int64_t{Entry(index)} * shape_.span;
    for (int64_t key = first; key < first + shape_.span; ++key) {
      if (seen_.contains(key)) keys.push_back(static_cast<int>(key));
    }
  }
  return keys;
}

int64_t KeyList::Needle(uint64_t choice) const {
  const int most = shape_.max_entries;
  const auto anywhere = static_cast<int>((choice >> 8) % most);
  const std::array indices = {0,        most - 1, Length() - 1,   Length(),
                              anywhere, anywhere, anywhere & ~63, anywhere | 63};
  const int64_t entry = Entry(std::clamp(indices[choice % indices.size()], 0, most - 1));
  return (entry * shape_.span) + static_cast<int64_t>((choice >> 24) % shape_.span);
}

}  // namespace quire::conformance
