#pragma once

#include <array>
#include <cstdint>

#include "quire/types.h"

namespace quire {

// The arguments of a small, valid call in host memory, for a test to spoil one at a time: two
// sequences of 1 and 2 queries over 5 and 8 keys, in a pool of 4 pages of 4.
struct ValidCall {
  ValidCall() = default;
  ValidCall(const ValidCall&) = delete;
  ValidCall& operator=(const ValidCall&) = delete;

  std::array<int32_t, 3> q_offsets = {0, 1, 3};
  std::array<int32_t, 2> kv_lens = {5, 8};
  std::array<int32_t, 4> entries = {0, 1, 2, 3};
  std::array<int32_t, 3> other = {};  // For the optional array that a test adds.
  std::array<float, 128> input = {};
  std::array<float, 128> output = {};
  std::array<float, 128> pool = {};
  uint64_t tree_word = 0;

  AttentionConfig config = {.query_heads = 2,
                            .kv_heads = 1,
                            .key_dim = 8,
                            .value_dim = 8,
                            .query_type = DType::kFloat32,
                            .kv_type = DType::kFloat32,
                            .page_size = 4};
  BatchLimits limits = {.max_sequences = 2, .max_tokens = 3, .max_query_len = 2, .max_kv_len = 8};
  Batch batch = {.num_sequences = 2,
                 .num_tokens = 3,
                 .q_offsets = q_offsets.data(),
                 .kv_lens = kv_lens.data(),
                 .pages = {.entries = entries.data(), .row_stride = 2, .width = 2}};
  InputRows rows = DenseRows<const void>(input.data(), 2, 8);
  KvCache cache = {
      .keys = {pool.data(), 32, 8, 8}, .values = {pool.data(), 32, 8, 8}, .num_pages = 4};
  AttendArgs args = {.query = rows, .cache = cache, .output = DenseRows<void>(output.data(), 2, 8)};
  WriteKvArgs write = {config, {rows, rows}, cache, entries.data(), 3};
  CopyPagesArgs copy = {config, cache, entries.data(), &entries[2], 2};
  PartialAttention part = {rows, DenseRows<const float>(input.data(), 2, 1)};
  MergeArgs merge = {DType::kFloat32, 3, 2, 8, part, part, args.output};
};

}  // namespace quire
