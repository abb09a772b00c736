// The names of element types, as flags and reports spell them.

#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "quire/types.h"

namespace quire {

// "fp16", "bf16", "fp32" or "fp8". The string is static.
const char* DTypeName(DType type);

// Also takes the spellings of PyTorch and Hugging Face, such as "bfloat16", in any case.
absl::StatusOr<DType> ParseDType(std::string_view name);

}  // namespace quire
