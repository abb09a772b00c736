// The two products of decode, with their operands swapped: S' = K Q' and O' = V' P'. Keys and dims
// then fill the 16 rows of an MMA and queries its 8 columns, so few queries waste little.
//
// With g = lane / 4 and t = lane % 4, a lane's accumulators [j][r][i] belong to query row
// 8r + 2t + i % 2, and to key or dim 16j + g + 8 * (i / 2).

#pragma once

#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace quire::cuda {

template <Element kKv, int kTileKeys, int kMmaColumns, bool kFloat = false>
struct DecodeMath {
  static constexpr Element kKvType = kKv;
  static constexpr bool kFp8 = kKv == Element::kFp8;
  // FP8 widens to fp16 in one instruction, so its products are in fp16 whatever Q is.
  static constexpr Element kType = kFp8 ? Element::kHalf : kKv;
  static constexpr int kKeys = kTileKeys;
  static constexpr int kKeyBlocks = kKeys / 16;
  static constexpr int kRowTiles = kMmaColumns / kRowsPerMma;
  // An fp32 query or weight is the sum of two fp16 terms, which carry 22 bits.
  static constexpr bool kFloatQuery = kFloat;
  static constexpr int kTerms = kFloat ? 2 : 1;
  static constexpr int kChunksPerStep = kFp8 ? 1 : 2;  // A step is 16 dims.
  static_assert(!kFp8 || kKeys == 32, "One ldmatrix reads 32 FP8 keys.");

  using Scores = float[kKeyBlocks][kRowTiles][4];
  using Operand = uint32_t[kRowTiles][kTerms][2];  // 16 dims of Q, or 16 keys of P.

  using Units = float[kRowTiles][2];  // What 1 stands for in each of a lane's rows.

  // FP8 arrives in an order of its own. Q follows it, and O is stored accordingly.
  static QUIRE_DEVICE int QueryDim(int half) {
    return kFp8 ? (4 * (Lane() % 4)) + (2 * half) : (2 * (Lane() % 4)) + (8 * half);
  }
  static QUIRE_DEVICE int OutputDim(int i) {
    return kFp8 ? (2 * (Lane() / 4)) + (i / 2) : (Lane() / 4) + (8 * (i / 2));
  }
  static QUIRE_DEVICE int Row(int row_tile, int i) {
    return (kRowsPerMma * row_tile) + (2 * (Lane() % 4)) + (i % 2);
  }
  static QUIRE_DEVICE int Key(int block, int i) {
    return (16 * block) + (Lane() / 4) + (8 * (i / 2));
  }

  static QUIRE_DEVICE void PackTerms(float low, float high, uint32_t (&terms)[kTerms]) {
    terms[0] = Pack<kType>(low, high);
    if constexpr (kTerms == 2) {
      const float2 rounded = Unpack<kType>(terms[0]);
      terms[1] = Pack<kType>(low - rounded.x, high - rounded.y);
    }
  }

  // Adds the 16 dims that start at `chunk` of a shared tile to the scores.
  template <typename Way>
  static QUIRE_DEVICE void AddToScores(uint32_t tile, int chunk, const Operand& query,
                                       Scores& scores, Way way) {
    uint32_t keys[kKeyBlocks][4];
    if constexpr (kFp8) {
      uint32_t bytes[4];
      LoadMatrices(ChunkAfter<kKeys>(tile + ChunkOffset<kKeys>(Lane(), 0), 0, chunk), bytes);
      WidenBlocks(bytes, way, keys, [](uint32_t(&a)[4], uint2 upper, uint2 lower) {
        a[0] = upper.x, a[1] = lower.x, a[2] = upper.y, a[3] = lower.y;
      });
    } else {
#pragma unroll
      for (int j = 0; j < kKeyBlocks; ++j) {
        LoadMatrices(ChunkAfter<kKeys>(tile + BlockDownward<kKeys>(Lane()), 16 * j, chunk),
                     keys[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) Multiply(keys[j], query, {{1, 1}}, scores[j]);
  }

  // Adds the weighted values of the 16 dims that start at `chunk` to the output.
  template <typename Way>
  static QUIRE_DEVICE void AddToOutput(uint32_t tile, int chunk,
                                       const Operand (&weights)[kKeyBlocks], const Units& units,
                                       float (&output)[kRowTiles][4], Way way) {
    uint32_t values[kKeyBlocks][4];
    if constexpr (kFp8) {
      uint32_t bytes[4];
      LoadMatricesTransposed(ChunkAfter<kKeys>(tile + ChunkOffset<kKeys>(Lane(), 0), 0, chunk),
                             bytes);
      // A register holds two dims of two keys. An operand wants two keys of one dim.
#pragma unroll
      for (uint32_t& word : bytes) word = __byte_perm(word, 0, 0x3120);
      WidenBlocks(bytes, way, values, [](uint32_t(&a)[4], uint2 upper, uint2 lower) {
        a[0] = upper.x, a[1] = upper.y, a[2] = lower.x, a[3] = lower.y;
      });
    } else {
#pragma unroll
      for (int j = 0; j < kKeyBlocks; ++j) {
        LoadMatricesTransposed(ChunkAfter<kKeys>(tile + BlockAcross<kKeys>(Lane()), 16 * j, chunk),
                               values[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) Multiply(values[j], weights[j], units, output);
  }

 private:
  template <typename Way, typename Arrange>
  static QUIRE_DEVICE void WidenBlocks(const uint32_t (&bytes)[4], Way way,
                                       uint32_t (&blocks)[kKeyBlocks][4], Arrange arrange) {
#pragma unroll
    for (int j = 0; j < kKeyBlocks; ++j) {
      arrange(blocks[j], way(bytes[2 * j]), way(bytes[(2 * j) + 1]));
    }
  }

  // Only fp32 queries have units other than 1.
  static QUIRE_DEVICE void Multiply(const uint32_t (&a)[4], const Operand& b, const Units& units,
                                    float (&c)[kRowTiles][4]) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      if constexpr (kFloatQuery) {
        // Tensor cores truncate as they accumulate, which an fp32 result would show.
        float product[4] = {};
        Mma<kType>(a, b[r][1][0], b[r][1][1], product);
        Mma<kType>(a, b[r][0][0], b[r][0][1], product);
#pragma unroll
        for (int i = 0; i < 4; ++i) c[r][i] = fmaf(product[i], units[r][i % 2], c[r][i]);
      } else {
        Mma<kType>(a, b[r][0][0], b[r][0][1], c[r]);
      }
    }
  }
};

}  // namespace quire::cuda
