// Turns the arrays of a cache into a quire_kv, and reads from them what they say of a config.

#pragma once

#include <cstdint>

#include "python/native/arguments.h"
#include "quire.h"

namespace quire::python {

// The names under which this call has its cache.
const CacheNames& CacheNamesOf(const Arguments& arguments);

// Everything but the query's heads and type, the mask and the selection. `rope_part` may give a
// latent value_dim.
quire_config InferCacheConfig(const Arguments& arguments, quire_table_form form,
                              const Tensor* rope_part);

// The tokens in a page of `cache`, which may be another number than the config's.
int32_t PageSizeOf(const Tensor& cache, const quire_config& config);

quire_kv ToKv(const Arguments& arguments, const CacheNames& names, const quire_config& config,
              bool written);
// Only the FP8 scales.
quire_kv ToKvScales(const Arguments& arguments, const quire_config& config,
                    const CacheNames& names = {});

}  // namespace quire::python
