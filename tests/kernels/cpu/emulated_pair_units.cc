#include "tests/kernels/cpu/emulated_pair_units.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "kernels/cpu/pair_products.h"

namespace quire::cpu {
namespace {

using Row = std::array<Pair, kPairLanes>;

float Low(Pair pair) { return std::bit_cast<float>(pair << 16); }
float High(Pair pair) { return std::bit_cast<float>(pair & 0xFFFF0000); }

struct Tiles {
  using Tile = std::array<Row, kPairLanes>;

  // Using a tile that is not configured throws, where the processor would fault.
  static inline thread_local std::optional<std::array<Tile, 8>> registers;
  static Tile& At(int tile) { return registers.value()[tile]; }  // NOLINT(*-optional-access)

  template <int kTile>
  static void Zero() {
    At(kTile) = {};
  }
  template <int kTile>
  static void Load(const void* source, int64_t stride) {
    for (int i = 0; i < kPairLanes; ++i) {
      std::memcpy(&At(kTile)[i], static_cast<const std::byte*>(source) + i * stride, sizeof(Row));
    }
  }
  template <int kTile>
  static void Store(void* destination, int64_t stride) {
    for (int i = 0; i < kPairLanes; ++i) {
      std::memcpy(static_cast<std::byte*>(destination) + i * stride, &At(kTile)[i], sizeof(Row));
    }
  }
  template <int kSums, int kLeft, int kRight>
  static void AddProduct() {
    AddProductOf(At(kSums), At(kLeft), At(kRight));
  }

  // The low and the high halves are summed apart, and then added to the tile.
  static void AddProductOf(Tile& sums, const Tile& left, const Tile& right) {
    for (int i = 0; i < kPairLanes; ++i) {
      std::array<float, kPairLanes> low = {};
      std::array<float, kPairLanes> high = {};
      for (int k = 0; k < kPairLanes; ++k) {
        for (int j = 0; j < kPairLanes; ++j) {
          low[j] += Low(left[i][k]) * Low(right[k][j]);
          high[j] += High(left[i][k]) * High(right[k][j]);
        }
      }
      for (int j = 0; j < kPairLanes; ++j) {
        sums[i][j] = std::bit_cast<Pair>(std::bit_cast<float>(sums[i][j]) + (low[j] + high[j]));
      }
    }
  }
};

struct Vectors {
  using Sums = std::array<float, kPairLanes>;
  using Pairs = Row;

  static Pairs Load(const Pair* source) {
    Pairs pairs;
    std::memcpy(pairs.data(), source, sizeof(pairs));
    return pairs;
  }
  static Pairs Broadcast(Pair pair) {
    Pairs pairs;
    pairs.fill(pair);
    return pairs;
  }
  static void Store(const Sums& sums, float* destination) {
    std::memcpy(destination, sums.data(), sizeof(sums));
  }
  static Sums AddProduct(Sums sums, const Pairs& a, const Pairs& b) {
    for (int j = 0; j < kPairLanes; ++j) {
      sums[j] = sums[j] + High(a[j]) * High(b[j]) + Low(a[j]) * Low(b[j]);
    }
    return sums;
  }
};

}  // namespace

constinit const PairUnit kEmulatedTiles = {.name = "EmulatedTiles",
                                           .acquire = [] { Tiles::registers.emplace(); },
                                           .release = [] { Tiles::registers.reset(); },
                                           .multiply = &MultiplyInTiles<Tiles>};
constinit const PairUnit kEmulatedVectors = {.name = "EmulatedVectors",
                                             .multiply = &MultiplyInVectors<Vectors>};

}  // namespace quire::cpu
