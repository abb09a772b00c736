#include "backend/cuda_support.h"

#include "quire/dtype.h"
#include "util/errors.h"

namespace quire {
namespace {

constexpr int kMaxDim = 256;
constexpr int kLatentKeyDim = 576;
constexpr int kLatentValueDim = 512;

}  // namespace

absl::Status CudaSupports(const AttentionConfig& config) {
  if (config.query_type == DType::kFloat32) {
    if (config.kv_type != DType::kFloat16) {
      return Unimplemented(
          "cuda takes query_type fp32 only over kv_type fp16, not %s; use 16-bit queries",
          DTypeName(config.kv_type));
    }
    if (config.latent) {
      return Unimplemented("cuda takes no query_type fp32 over a latent cache; use 16-bit queries");
    }
  } else if (config.kv_type != config.query_type && config.kv_type != DType::kFloat8E4M3) {
    return Unimplemented("cuda cannot attend with query_type %s over kv_type %s; use %s or fp8",
                         DTypeName(config.query_type), DTypeName(config.kv_type),
                         DTypeName(config.query_type));
  }
  if (config.latent) {
    if (config.key_dim != kLatentKeyDim || config.value_dim != kLatentValueDim) {
      return Unimplemented(
          "cuda takes a latent cache of key_dim %d and value_dim %d, not %d and %d", kLatentKeyDim,
          kLatentValueDim, config.key_dim, config.value_dim);
    }
  } else if (config.key_dim > kMaxDim || config.value_dim > kMaxDim) {
    return Unimplemented("cuda takes key_dim and value_dim up to %d, not %d and %d", kMaxDim,
                         config.key_dim, config.value_dim);
  }
  return absl::OkStatus();
}

}  // namespace quire
