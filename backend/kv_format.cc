#include "backend/kv_format.h"

#include <cstddef>

#include "backend/numeric.h"

namespace quire {

void KvRow::Load(const void* stored, std::span<float> row) const {
  const auto* from = static_cast<const std::byte*>(stored);
  for (const KvSegment& segment : segments) {
    LoadElements(segment.type, from, row.first(segment.elements));
    from += segment.bytes();
    row = row.subspan(segment.elements);
  }
}

void KvRow::Store(std::span<const float> row, void* stored) const {
  auto* to = static_cast<std::byte*>(stored);
  for (const KvSegment& segment : segments) {
    StoreElements(segment.type, row.first(segment.elements), to);
    to += segment.bytes();
    row = row.subspan(segment.elements);
  }
}

}  // namespace quire
