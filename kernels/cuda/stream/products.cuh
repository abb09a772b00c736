// A warpgroup's two products, with their operands swapped: S' = K Q' and O' = V' P'. Keys and dims
// then fill the 64 rows of a wgmma, and kRows queries its columns.
//
// With g = lane / 4 and t = lane % 4, a lane's accumulator i belongs to query 8 * (i / 4) + 2t +
// i % 2. In warp w it is key 16w + g + 8 * (i / 2 % 2) of the tile, and for dims see OutputDim.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/math.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/stream/memory.cuh"

namespace quire::cuda {

template <typename Config, int kRows>
class StreamProducts {
 public:
  static constexpr int kBlocks = Config::kValueDim / 64;
  using Scores = float[kRows / 2];
  using Output = float[kBlocks][kRows / 2];

  // Within a warp's 16 dims of a block, for the first or the second half of four accumulators.
  static QUIRE_DEVICE int OutputDim(int half) {
    return Config::kFp8 ? (2 * (Lane() / 4)) + half : (Lane() / 4) + (8 * half);
  }

  // Over FP8 the queries' dims must be in the order that HalfQueries can leave them in.
  static QUIRE_DEVICE void Score(uint32_t stage, uint32_t query_tile, int warp, Scores& scores) {
    SharedOperand<kStreamRows> queries(query_tile);
    const auto multiply = [&](auto keys, int step) {
      Wgmma<kType, SumOver::kColumns, true>(keys, queries.Columns(step), scores);
    };
#pragma unroll
    for (float& score : scores) score = 0;
    Pin(scores);
    if constexpr (Config::kFp8) {
      const uint32_t rows = stage + (16 * warp * kPanelBytes) + BlockDownward<kStreamKeys>(Lane());
      FromRegisters<Config::kKeyDim / 64>(
          [&](int pair, uint32_t* a) {
            uint32_t bytes[4];
            LoadMatrices(ChunkAfter<kStreamKeys>(rows, 0, 2 * pair), bytes);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const uint2 halves = ByConversion()(bytes[i]);
              a[(4 * (i / 2)) + (i % 2)] = halves.x;
              a[(4 * (i / 2)) + (i % 2) + 2] = halves.y;
            }
          },
          multiply);
    } else {
      SharedOperand<kStreamKeys> keys(stage);
#pragma unroll 1
      for (int panel = 0; panel < Config::kKeyDim / 64; ++panel) {
        BeginWgmmas();
#pragma unroll
        for (int step = 0; step < 4; ++step) multiply(keys.Columns(step), step);
        CommitWgmmas();
        keys.SkipPanel();
        queries.SkipPanel();
      }
    }
    WaitForWgmmas<0>();
    Pin(scores);
  }

  // Over the warp's own keys, which no other reads. The warpgroup must then meet.
  static QUIRE_DEVICE void StoreWeights(uint32_t stage, int warp, const Scores& weights) {
    const uint32_t rows = stage + Config::kWeightsOffset + (16 * warp * kPanelBytes) +
                          BlockDownward<kStreamKeys>(Lane());
    uint32_t pairs[kRows / 4];
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) pairs[i] = Pack<kType>(weights[2 * i], weights[2 * i + 1]);
    if constexpr (kRows == 8) StoreTwoMatrices(rows, pairs);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      StoreMatrices(ChunkAfter<kStreamKeys>(rows, 0, 2 * i), &pairs[4 * i]);
    }
    FenceAsyncProxy();
  }

  static QUIRE_DEVICE void AddValues(uint32_t stage, int warp, Output& output) {
    SharedOperand<kStreamKeys> weights(stage + Config::kWeightsOffset);
    const uint32_t values = stage + Config::kValuesOffset;
    PinOutput(output);
    if constexpr (Config::kFp8) {
      const uint32_t rows = values + ChunkOffset<kStreamKeys>(Lane(), warp);
      FromRegisters<kBlocks>(
          [&](int pair, uint32_t* a) {
            uint32_t bytes[4];
            LoadMatricesTransposed(ChunkAfter<kStreamKeys>(rows, 32 * (pair % 2), 4 * (pair / 2)),
                                   bytes);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              // A register holds two dims of two keys. An operand wants two keys of one dim.
              const uint2 halves = ByConversion()(__byte_perm(bytes[i], 0, 0x3120));
              a[2 * i] = halves.x;
              a[(2 * i) + 1] = halves.y;
            }
          },
          [&](const uint32_t* a, int step) {
            Wgmma<kType, SumOver::kRows, true>(a, weights.Rows(step % 4), output[step / 4]);
          });
    } else {
      SharedOperand<kStreamKeys> panels(values);
#pragma unroll 1
      for (int step = 0; step < kStreamKeys / 16; ++step) {
        BeginWgmmas();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          // A panel is as long as the rows of four steps.
          Wgmma<kType, SumOver::kRows, true, SumOver::kRows>(panels.Rows(4 * block),
                                                             weights.Rows(0), output[block]);
        }
        CommitWgmmas();
        panels.SkipRows();
        weights.SkipRows();
      }
    }
    WaitForWgmmas<0>();
    PinOutput(output);
  }

 private:
  static constexpr Element kType = Config::kType;

  static QUIRE_DEVICE void PinOutput(Output& output) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) Pin(output[block]);
  }

  // widen(pair, a) makes the operands of two steps. Four steps are widened while the four before
  // are multiplied.
  template <int kGroups, typename Widen, typename Multiply>
  static QUIRE_DEVICE void FromRegisters(Widen widen, Multiply multiply) {
    uint32_t operands[2][16];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      uint32_t(&a)[16] = operands[group % 2];
      if (group >= 2) WaitForWgmmas<1>();
      widen(2 * group, &a[0]);
      widen((2 * group) + 1, &a[8]);
      Pin(a);
      BeginWgmmas();
#pragma unroll
      for (int i = 0; i < 4; ++i) multiply(static_cast<const uint32_t*>(&a[4 * i]), 4 * group + i);
      CommitWgmmas();
    }
  }
};

}  // namespace quire::cuda
