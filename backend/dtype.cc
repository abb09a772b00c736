#include "quire/dtype.h"

#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace quire {
namespace {

struct Spelling {
  const char* name;
  DType type;
};

// The first spelling of each type is its name.
constexpr auto kSpellings = std::to_array<Spelling>({
    {"fp16", DType::kFloat16},
    {"float16", DType::kFloat16},
    {"half", DType::kFloat16},
    {"bf16", DType::kBFloat16},
    {"bfloat16", DType::kBFloat16},
    {"fp32", DType::kFloat32},
    {"float32", DType::kFloat32},
    {"float", DType::kFloat32},
    {"fp8", DType::kFloat8E4M3},
    {"fp8_e4m3", DType::kFloat8E4M3},
    {"e4m3", DType::kFloat8E4M3},
    {"float8_e4m3fn", DType::kFloat8E4M3},
});

}  // namespace

const char* DTypeName(DType type) {
  for (const Spelling& spelling : kSpellings) {
    if (spelling.type == type) return spelling.name;
  }
  return "unknown";
}

absl::StatusOr<DType> ParseDType(std::string_view name) {
  const std::string lower = absl::AsciiStrToLower(std::string(name));
  for (const Spelling& spelling : kSpellings) {
    if (lower == spelling.name) return spelling.type;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("\"%s\" is not an element type; use fp16, bf16, fp32 or fp8",
                      absl::CHexEscape(std::string(name))));
}

}  // namespace quire
