#include "backend/cuda/tensor_maps.h"

#include <cuda.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "backend/cuda_device/driver.h"
#include "kernels/cuda/common/swizzle.h"

namespace quire {
namespace {

static_assert(sizeof(cuda::TensorMaps::Map) == sizeof(CUtensorMap));

bool Encode(const cuda::PagedTensor& tensor, const std::array<cuuint64_t, 4>& extents,
            cuuint32_t box_tokens, cuda::TensorMaps::Map& map) {
  // FP8 lands as it is stored, and is swizzled when it is widened.
  const bool is_fp8 = extents[0] == static_cast<cuuint64_t>(tensor.row_bytes);
  static auto* const encode =
      FindInDriver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array<int64_t, 3> given = {tensor.token_stride, tensor.head_stride,
                                        tensor.page_stride};
  std::array<cuuint64_t, 3> strides = {};
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const int64_t stride = extents[axis + 1] == 1 ? tensor.row_bytes : given[axis];
    if (stride <= 0) return false;
    strides[axis] = stride;
  }
  const std::array<cuuint32_t, 4> box = {cuda::kPanelBytes / 2, box_tokens, 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  CUtensorMap encoded;
  if (encode == nullptr ||
      encode(&encoded, is_fp8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
             extents.size(), tensor.data, extents.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             is_fp8 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    return false;
  }
  std::memcpy(&map, &encoded, sizeof map);
  return true;
}

}  // namespace

cuda::TensorMaps MapCache(const cuda::AttendParams& params, int tile_keys) {
  const cuda::Shape& shape = params.shape;
  const cuda::Cache& cache = params.cache;
  const cuda::Paging& paging = cache.paging;
  const bool ragged = !cache.keys.entries;
  // A box may not reach into another page, unless no sequence has one.
  const bool is_unpaged = ragged || params.batch.width == 1;
  const int box_tokens = is_unpaged ? tile_keys : std::gcd(paging.page_size.value(), tile_keys);
  // A box must start where the swizzle's pattern of eight rows does.
  if (cache.half_aligned || paging.first_entry != 0 || box_tokens % 8 != 0) return {};

  const auto extents = [&](cuuint64_t dim) -> std::array<cuuint64_t, 4> {
    const cuuint64_t heads = shape.kv_heads;
    const cuuint64_t pages = paging.entry_count / paging.entries_per_page.value();
    if (ragged) return {dim, pages, heads, 1};
    return {dim, static_cast<cuuint64_t>(paging.page_size.value()), heads, pages};
  };
  cuda::TensorMaps maps = {.box_tokens = box_tokens};
  if (!Encode(cache.keys, extents(shape.key_dim), box_tokens, maps.keys)) return {};
  if (shape.latent) {
    maps.values = maps.keys;
  } else if (!Encode(cache.values, extents(shape.value_dim), box_tokens, maps.values)) {
    return {};
  }
  return maps;
}

}  // namespace quire
