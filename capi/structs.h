// The one rule by which the structs of quire.h cross the boundary, whichever release's header the
// caller was compiled with: only struct_size bytes of the caller's struct exist, and the fields
// past them are zero. So the library never uses a caller's struct in place, only a copy made here.

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire.h"
#include "util/status_macros.h"

namespace quire::capi {

// The size of each struct in the first release that had it. No header gives less, so less is a
// mistake. A new struct adds a line, and a struct that grows changes none.
constexpr size_t FirstSize(const quire_attend_args*) { return 272; }
constexpr size_t FirstSize(const quire_backend_info*) { return 48; }
constexpr size_t FirstSize(const quire_backend_options*) { return 16; }
constexpr size_t FirstSize(const quire_batch*) { return 208; }
constexpr size_t FirstSize(const quire_cache_options*) { return 40; }
constexpr size_t FirstSize(const quire_cache_stats*) { return 96; }
constexpr size_t FirstSize(const quire_config*) { return 60; }
constexpr size_t FirstSize(const quire_copy_args*) { return 40; }
constexpr size_t FirstSize(const quire_kv*) { return 120; }
constexpr size_t FirstSize(const quire_limits*) { return 20; }
constexpr size_t FirstSize(const quire_merge_args*) { return 224; }
constexpr size_t FirstSize(const quire_prompt*) { return 48; }
constexpr size_t FirstSize(const quire_model_layer*) { return 44; }
constexpr size_t FirstSize(const quire_model_options*) { return 12; }
constexpr size_t FirstSize(const quire_top_keys_args*) { return 104; }
constexpr size_t FirstSize(const quire_write_args*) { return 120; }

struct StructSizes {
  size_t first;
  size_t known;  // To this library.
};

// Copy `count` structs from a caller's array to a zeroed one of the library's, and back. The
// caller's stride is its struct_size.
absl::Status CopyStructsIn(const char* name, StructSizes sizes, const void* given, size_t count,
                           void* ours);
absl::Status CopyStructsOut(const char* name, StructSizes sizes, const void* ours, size_t count,
                            void* given);

// Unimplemented if a caller with a later header has set a field that this library lacks. A null
// `given` reads as all defaults.
template <typename Struct>
absl::StatusOr<Struct> ReadInput(const char* name, const Struct* given) {
  Struct ours = {.struct_size = sizeof(Struct)};
  QUIRE_RETURN_IF_ERROR(CopyStructsIn(name, {FirstSize(given), sizeof(Struct)}, given,
                                      given != nullptr ? 1 : 0, &ours));
  return ours;
}

template <typename Struct>
absl::StatusOr<std::vector<Struct>> ReadInputs(const char* name, const Struct* given,
                                               size_t count) {
  std::vector<Struct> ours(count);
  QUIRE_RETURN_IF_ERROR(
      CopyStructsIn(name, {FirstSize(given), sizeof(Struct)}, given, count, ours.data()));
  return ours;
}

// Both leave alone the caller's struct_size, and any later fields that this library lacks.
template <typename Struct>
absl::Status WriteOutputs(const char* name, std::span<const Struct> values, Struct* outputs) {
  return CopyStructsOut(name, {FirstSize(outputs), sizeof(Struct)}, values.data(), values.size(),
                        outputs);
}

template <typename Struct>
absl::Status WriteOutput(const char* name, const Struct& value, Struct* output) {
  return WriteOutputs(name, std::span(&value, 1), output);
}

}  // namespace quire::capi
