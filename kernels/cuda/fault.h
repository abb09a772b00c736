// A bad value in a batch, as a kernel records it for the host. See docs/semantics.md.

#pragma once

#include <cstdint>

namespace quire::cuda {

enum class Field : int32_t {
  kNone,
  kQueryOffsets,
  kQueryOrder,  // Offsets that descend. The bound is the one before.
  kQueryLengths,
  kQueryLimit,
  kRows,
  kPageOffsets,
  kPageOrder,
  kKvLengths,
  kKvStarts,
  kTotalLengths,
  kShare,  // A kv_len that is not the context shard's share, which is the bound.
  kEntries,
  kKeyPages,
  kValuePages,
  kFirstKeys,  // Key ranges that decrease. The bound is the one before.
  kLastKeys,
};

// Unless its field says otherwise, the value should have been from 0 to `bound`. It is written in
// one store, so the host never sees half of one.
struct alignas(16) Fault {
  Field field;
  int32_t index;  // In the field's array; of the sequence, for a page table.
  int32_t value;
  int32_t bound;
};

}  // namespace quire::cuda
