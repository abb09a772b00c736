// Random numbers that are the same with every compiler and standard library.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace quire::conformance {

// A well-mixed function of its arguments, by SplitMix64's finaliser.
template <typename... Parts>
constexpr uint64_t Hash(Parts... parts) {
  uint64_t state = 0;
  for (const uint64_t part : {static_cast<uint64_t>(parts)...}) {
    state += part + 0x9E3779B97F4A7C15;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB;
    state ^= state >> 31;
  }
  return state;
}

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  int Between(int least, int most) {
    return least + static_cast<int>(Hash(seed_, drawn_++) % (most - least + 1));
  }

  bool OneIn(int count) { return Between(1, count) == 1; }

  template <typename Value>
  Value Pick(std::initializer_list<Value> values) {
    return values.begin()[Between(0, static_cast<int>(values.size()) - 1)];
  }

  // Close to a standard normal.
  float Normal() {
    float sum = 0;
    for (int i = 0; i < 3; ++i) sum += static_cast<float>(Between(-(1 << 23), 1 << 23)) * 0x1p-23F;
    return sum;
  }

  template <typename Value>
  void Shuffle(std::vector<Value>& values) {
    for (int i = static_cast<int>(values.size()) - 1; i > 0; --i) {
      std::swap(values[i], values[Between(0, i)]);
    }
  }

 private:
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

}  // namespace quire::conformance
