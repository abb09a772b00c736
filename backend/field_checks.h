// Checks of single fields, which the validation of configs and of arguments share.

#pragma once

#include <cstdint>
#include <initializer_list>

#include "absl/status/status.h"
#include "quire/dtype.h"
#include "util/errors.h"

namespace quire {

struct NamedField {
  const char* name;
  int64_t value;
};

inline absl::Status CheckAtLeast(int64_t least, std::initializer_list<NamedField> fields) {
  for (const NamedField& field : fields) {
    if (field.value < least) {
      return InvalidArgument("%s is %d; it must be at least %d", field.name, field.value, least);
    }
  }
  return absl::OkStatus();
}

inline absl::Status CheckOutputType(const char* name, DType type) {
  if (type == DType::kFloat16 || type == DType::kBFloat16 || type == DType::kFloat32) {
    return absl::OkStatus();
  }
  return InvalidArgument("%s is %s; use fp16, bf16 or fp32", name, DTypeName(type));
}

struct OptionalField {
  const char* name;
  bool is_set;
};

// The name of the first of `fields` that is set, or null.
constexpr const char* FirstSet(std::initializer_list<OptionalField> fields) {
  for (const OptionalField& field : fields) {
    if (field.is_set) return field.name;
  }
  return nullptr;
}

}  // namespace quire
