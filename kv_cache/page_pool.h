// Reference-counted page ids, and the index that finds them by prefix.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kv_cache/hashes.h"
#include "quire/kv_cache_types.h"

namespace quire {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// The pages of one layer group. It never touches their contents. A page is in use (it has
// references), cached (it has none but is published) or free. Calls take constant time, and
// memory grows with the pages ever used, not with the capacity. Not thread-safe.
class PagePool {
 public:
  explicit PagePool(int32_t capacity) : capacity_(capacity) {}

  PageCounts counts() const;
  int32_t capacity() const { return capacity_; }
  int32_t in_use() const { return in_use_; }
  int32_t available() const { return capacity_ - in_use_; }
  int64_t evictions() const { return evictions_; }
  bool IsShared(PageId page) const { return pages_[page].references > 1; }
  bool IsIdle(PageId page) const { return pages_[page].references == 0; }
  bool IsPublished(PageId page) const { return pages_[page].published; }
  // REQUIRES: `page` is published.
  const Digest& NameOf(PageId page) const { return pages_[page].digest; }

  // The cached page that Allocate would evict, or kNoPage if it would take a free one.
  PageId NextVictim() const { return free_pages() > 0 ? kNoPage : oldest_; }
  // Returns each cached page once, in the order of eviction, when it is among the next `lead` pages
  // that Allocate will give. Otherwise kNoPage.
  PageId NextInLine(int32_t lead);

  // Returns an unpublished page with one reference: a free one, or else the longest idle.
  // REQUIRES: available() > 0.
  PageId Allocate();

  // REQUIRES: `page` is in use or cached.
  void Retain(PageId page);
  // If a twin kept `page` out of the index, and has since gone idle or been evicted, `page` takes
  // over. That keeps a prefix from being older than the pages that depend on it.
  void Release(PageId page);

  // The page published as `digest`, or kNoPage.
  PageId Find(const Digest& digest) const;

  // Makes `page` findable. If a twin already is, an idle twin is freed in favour of `page`, and one
  // in use keeps its place. REQUIRES: `page` is in use and will not be written while published.
  void Publish(PageId page, const Digest& digest);
  // A hint that Publish is about to be called.
  void Prefetch(PageId page, const Digest& digest) const {
    __builtin_prefetch(&pages_[page]);
    index_.prefetch(digest);
  }
  // Undoes Publish, so that `page` can be written. REQUIRES: `page` is in use.
  void Unpublish(PageId page);
  // Frees the cached pages, and takes their names from those in use. Its time follows the pages.
  void UnpublishAll();

 private:
  struct Page {
    Digest digest;
    int32_t references = 0;
    bool named = false;      // `digest` stands for its contents.
    bool published = false;  // It is named, and is the one that the index finds.
    bool announced = false;  // It is cached, and NextInLine has returned it.
    // Neighbours in the list of cached pages.
    PageId older = kNoPage;
    PageId newer = kNoPage;
  };

  int32_t free_pages() const { return capacity_ - in_use_ - cached_; }
  void LinkAsNewest(PageId page);
  void Unlink(PageId page);

  int32_t capacity_;
  int32_t in_use_ = 0;
  int32_t cached_ = 0;
  int64_t evictions_ = 0;
  std::vector<Page> pages_;  // Ids from its size up have never been used.
  std::vector<PageId> free_;
  PageId oldest_ = kNoPage;
  PageId newest_ = kNoPage;
  PageId unannounced_ = kNoPage;  // The oldest such page. All that are newer are too.
  int32_t announced_ = 0;
  absl::flat_hash_map<Digest, PageId, Digest::Hash> index_;
};

}  // namespace quire
