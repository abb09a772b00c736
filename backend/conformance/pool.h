// A KV cache on the host, in any layout, which can be uploaded and later compared.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/conformance/harness.h"
#include "backend/conformance/scenario.h"
#include "backend/kv_format.h"

namespace quire::conformance {

// Pages and slots are numbered without gaps here. PageId gives the number that a backend sees.
class Pool {
 public:
  // Takes its shape, layout and first contents from `scenario`. With kRagged a page is one token.
  Pool(const Scenario& scenario, int64_t pages);

  int64_t pages() const { return pages_; }
  int64_t PageId(int64_t page) const { return page < pages_ / 2 ? page : page + gap_pages_; }
  int64_t SlotId(int64_t slot) const {
    return (PageId(slot / page_size_) * page_size_) + (slot % page_size_);
  }
  // The first slot that a backend sees as outside the cache.
  int64_t EndSlotId() const { return (pages_ + gap_pages_) * page_size_; }

  std::byte* Key(int64_t slot, int64_t head) { return At(keys_, slot, head); }
  std::byte* Value(int64_t slot, int64_t head) { return At(values_, slot, head); }
  std::byte* Scales(int64_t slot) { return At(keys_, slot, 0, &TokenPlace::scales); }  // If packed.
  const CacheTensor& key_strides() const { return keys_.strides; }

  KvCache Upload(DeviceMemory& memory);
  // Overwrites the device's copy with this one.
  void Refresh(DeviceMemory& memory) const;

  // Whether the device's copy has the bytes that this one has now, those around the pages included.
  absl::Status Compare(DeviceMemory& memory) const;

 private:
  struct View {
    int64_t offset = 0;
    CacheTensor strides = {};
  };

  // Both return the number of elements.
  int64_t LayOut(CacheLayout layout);
  int64_t LayOutPacked(CacheLayout layout, int64_t pages, int64_t tokens);
  std::byte* At(const View& view, int64_t slot, int64_t head,
                int64_t TokenPlace::* part = &TokenPlace::row);
  size_t GapBytes() const;
  size_t BytesBeforeGap() const;

  AttentionConfig config_;
  KvFormat format_;
  int64_t element_bytes_;
  int64_t pages_;
  int64_t page_size_;
  int64_t gap_pages_ = 0;
  View keys_;
  View values_;
  std::vector<std::byte> bytes_;
  std::byte* uploaded_ = nullptr;
};

}  // namespace quire::conformance
