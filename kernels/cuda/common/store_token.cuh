// Writes new keys and values into a cache, eight elements to a thread.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/fp8.h"
#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

QUIRE_DEVICE void ConvertElements(const Shape& shape, const char* from, float scale, char* to) {
  const uint4 words = *reinterpret_cast<const uint4*>(from);
  if (shape.query_type == Element::kFloat) {
    const uint4 more = *reinterpret_cast<const uint4*>(from + sizeof(uint4));
    const auto narrow = [](uint32_t low, uint32_t high) {
      return Pack<Element::kHalf>(__uint_as_float(low), __uint_as_float(high));
    };
    *reinterpret_cast<uint4*>(to) = {narrow(words.x, words.y), narrow(words.z, words.w),
                                     narrow(more.x, more.y), narrow(more.z, more.w)};
  } else if (shape.kv_type == Element::kFp8) {
    const auto narrow = [&](uint32_t word) {
      const float2 pair = Unpack(shape.query_type, word);
      return FloatToFp8(pair.x / scale) | (FloatToFp8(pair.y / scale) << 8);
    };
    *reinterpret_cast<uint2*>(to) = {narrow(words.x) | (narrow(words.y) << 16),
                                     narrow(words.z) | (narrow(words.w) << 16)};
  } else {
    *reinterpret_cast<uint4*>(to) = words;
  }
}

// Where a new token's `element` comes from. Its head is a KV head.
QUIRE_DEVICE const char* SourceOf(const Shape& shape, const NewTokens& source,
                                  const QueryRow& token, int element) {
  const int first_dim = shape.latent ? shape.value_dim : shape.key_dim;
  const bool in_second = element >= first_dim;
  return AddressOf(in_second ? source.values : source.keys, token) +
         ((in_second ? element - first_dim : element) * BytesOf(shape.query_type));
}

// Does store number `index` of `token`, whose head is a KV head. find_row(tensor) is the token's
// row in the keys or the values, or null to skip it.
template <typename FindRow>
QUIRE_DEVICE void StoreElements(const Shape& shape, const Cache& cache, const NewTokens& source,
                                const QueryRow& token, int index, FindRow find_row) {
  const int element = index * kStoreWidth;
  const bool is_value = element >= shape.key_dim;
  const PagedTensor& tensor = is_value ? cache.values : cache.keys;
  char* row = find_row(tensor);
  if (row == nullptr) return;
  ConvertElements(shape, SourceOf(shape, source, token, element), ScaleOf(tensor, token.head),
                  row + ((is_value ? element - shape.key_dim : element) * BytesOf(shape.kv_type)));
}

// The block appends those of a sequence's new tokens that become `keys`, for some of its heads.
QUIRE_COLD void AppendKeys(const AttendParams& params, Sequence sequence, KeyRange keys,
                           int first_head, int heads) {
  const int first_new = sequence.kv_len - sequence.q_len;
  const int stores = StoresPerHead(params.shape);
  const int first_key = Max(keys.begin, first_new);
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < Max(keys.end - first_key, 0) * heads * stores;
       i += blockDim.x) {
    const int key = first_key + (i / stores / heads);
    const QueryRow token = {QueryOf(sequence, key - first_new), first_head + (i / stores % heads)};
    StoreElements(params.shape, params.cache, params.append, token, i % stores,
                  [&](const PagedTensor& tensor) {
                    return FindRow(params.cache.paging, tensor, sequence.table, key, token.head);
                  });
  }
}

}  // namespace quire::cuda
