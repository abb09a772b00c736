// A PairProduct in terms of a few instructions. Those are a template parameter, so that the tests
// can run these loops on any processor.

#pragma once

#include <cstdint>

#include "kernels/cpu/pair_unit.h"

namespace quire::cpu {

// A tile is 16 rows of 16 pairs or floats, and a vector is one such row.
inline constexpr int kPairLanes = 16;

// `Tiles` has AMX's eight registers and these instructions, whose strides are in bytes:
//
//   Zero<t>()   Load<t>(source, stride)   Store<t>(destination, stride)
//   AddProduct<c, a, b>()   c[i][j] += the sum over k of a[i][k] . b[k][j]
//
// Four tiles hold sums and two hold each operand, so that every load serves two products.
template <typename Tiles>
void MultiplyInTiles(const PairProduct& product) {
  constexpr int64_t kRowBytes = kPairBlock * sizeof(Pair);
  const int64_t left_bytes = product.left_stride * sizeof(Pair);
  for (int64_t first = 0; first < product.height; first += kPairBlock) {
    Tiles::template Zero<0>();
    Tiles::template Zero<1>();
    Tiles::template Zero<2>();
    Tiles::template Zero<3>();
    for (int64_t k = 0; k < product.depth; k += kPairLanes) {
      const Pair* left = product.left + first * product.left_stride + k;
      const Pair* right = product.right + k * kPairBlock;
      Tiles::template Load<4>(left, left_bytes);
      Tiles::template Load<6>(right, kRowBytes);
      Tiles::template AddProduct<0, 4, 6>();
      Tiles::template Load<7>(right + kPairLanes, kRowBytes);
      Tiles::template AddProduct<1, 4, 7>();
      Tiles::template Load<5>(left + kPairLanes * product.left_stride, left_bytes);
      Tiles::template AddProduct<2, 5, 6>();
      Tiles::template AddProduct<3, 5, 7>();
    }
    float* upper = product.sums + first * kPairBlock;
    float* lower = upper + kPairLanes * kPairBlock;
    Tiles::template Store<0>(upper, kRowBytes);
    Tiles::template Store<1>(upper + kPairLanes, kRowBytes);
    Tiles::template Store<2>(lower, kRowBytes);
    Tiles::template Store<3>(lower + kPairLanes, kRowBytes);
  }
}

// `Vectors` has the types Sums and Pairs, of which the first starts as zeros, and these:
//
//   Load(source)   Broadcast(pair)   Store(sums, destination)
//   AddProduct(sums, a, b)   sums[j] + a[j] . b[j]
template <typename Vectors, int kColumns>
void MultiplyColumns(const PairProduct& product) {
  constexpr int kStrip = 8;  // Half of the registers hold sums.
  for (int64_t first = 0; first < product.height; first += kStrip) {
    const Pair* left = product.left + first * product.left_stride;
    typename Vectors::Sums sums[kStrip * kColumns] = {};
    for (int64_t k = 0; k < product.depth; ++k) {
      const Pair* right = product.right + k * kPairBlock;
#pragma GCC unroll 16
      for (int i = 0; i < kStrip * kColumns; ++i) {
        sums[i] = Vectors::AddProduct(
            sums[i], Vectors::Broadcast(left[i / kColumns * product.left_stride + k]),
            Vectors::Load(right + i % kColumns * kPairLanes));
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kStrip * kColumns; ++i) {
      Vectors::Store(
          sums[i], product.sums + (first + i / kColumns) * kPairBlock + i % kColumns * kPairLanes);
    }
  }
}

template <typename Vectors>
void MultiplyInVectors(const PairProduct& product) {
  if (product.width <= kPairLanes) {
    MultiplyColumns<Vectors, 1>(product);
  } else {
    MultiplyColumns<Vectors, 2>(product);
  }
}

}  // namespace quire::cpu
