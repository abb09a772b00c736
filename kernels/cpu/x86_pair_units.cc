// The instructions of AMX and AVX512-BF16. This file alone is compiled for them, so nothing in it
// may run, or be shared with another file, unless the processor has them.

#include <immintrin.h>

#include <cstdint>

#include "kernels/cpu/pair_products.h"
#include "kernels/cpu/pair_unit.h"

namespace quire::cpu {
namespace {

// Palette 1, with each of the eight tiles at its largest.
struct alignas(64) TileConfig {
  uint8_t palette_and_reserved[16] = {1};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileConfig) == 64);

// GCC's intrinsics for these take no template argument as a tile, and do not say what they read.
struct AmxTiles {
  // Other libraries configure the tiles in their own ways, so no thread keeps them.
  static void Acquire() {
    static constexpr TileConfig kConfig;
    asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  static void Release() { asm volatile("tilerelease"); }

  template <int kTile>
  static void Zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  static void Load(const void* source, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void Store(void* destination, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(destination), "r"(stride), "i"(kTile)
                 : "memory");
  }
  template <int kSums, int kLeft, int kRight>
  static void AddProduct() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

struct Bf16Vectors {
  using Sums = __m512;
  using Pairs = __m512i;

  static Pairs Load(const Pair* source) { return _mm512_loadu_si512(source); }
  static Pairs Broadcast(Pair pair) { return _mm512_set1_epi32(static_cast<int>(pair)); }
  static void Store(Sums sums, float* destination) { _mm512_storeu_ps(destination, sums); }
  static Sums AddProduct(Sums sums, Pairs a, Pairs b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }
};

}  // namespace

constinit const PairUnit kAmx = {.name = "AMX",
                                 .acquire = &AmxTiles::Acquire,
                                 .release = &AmxTiles::Release,
                                 .multiply = &MultiplyInTiles<AmxTiles>};
constinit const PairUnit kAvx512Bf16 = {.name = "BF16",
                                        .multiply = &MultiplyInVectors<Bf16Vectors>};

}  // namespace quire::cpu
