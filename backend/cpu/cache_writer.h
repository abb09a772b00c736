// Writes new keys and values to a cache.

#pragma once

#include <cstdint>

#include "backend/host_batch.h"
#include "kernels/cpu/simd.h"
#include "quire/types.h"

namespace quire::cpu {

// Stores every head of one token of `source` at `slot`, unless that is null.
void WriteToken(const Simd& simd, const AttentionConfig& config, const KvCache& cache,
                const NewKv& source, int64_t token, TokenAddress slot);

// Does nothing if either page is outside the cache.
void CopyPage(const AttentionConfig& config, const KvCache& cache, int64_t from, int64_t to);

}  // namespace quire::cpu
