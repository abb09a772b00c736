// One layer group's pages on the device, and the copies of them that the host tier keeps.

#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "kv_cache/hashes.h"
#include "kv_cache/page_pool.h"
#include "quire/kv_cache_types.h"

namespace quire {

struct TierCopy {
  int32_t group = 0;
  PageId device = kNoPage;
  PageId host = kNoPage;
};

// Copies between the tiers are handed out in batches, numbered from 1.
struct TierBatch {
  uint64_t number = 0;
  std::vector<TierCopy> saves;  // To the host.
  std::vector<TierCopy> loads;  // To the device.
  // Few pages would be evicted before the unfinished saves' own, so those cannot wait for a step.
  bool is_urgent = false;
};

// The batches up to these numbers have finished their saves, and their loads.
struct TierProgress {
  uint64_t saved = 0;
  uint64_t loaded = 0;
};

// It never touches page contents. Calls that PagePool has too act on the device's pages. Not
// thread-safe.
//
// A page is saved well before it is evicted, so that eviction itself copies nothing. Up to half of
// the tier holds such early copies, of the pages next in line. Where that half can hold the whole
// device, a page is saved as soon as it is published. A page that is reused before its save has
// finished is lost, since the alternative is to make a step wait.
//
// A host page is in use while it is being copied, and is published only once it is complete.
class TieredPool {
 public:
  // With 0 host_pages there is no tier.
  TieredPool(int32_t group, int32_t device_pages, int32_t host_pages);

  const PagePool& device() const { return device_; }
  bool IsOnHost(const Digest& name) const { return lead_ > 0 && host_.Find(name) != kNoPage; }
  void AddTo(CacheStats& stats) const;

  PageId Allocate();
  void Retain(PageId page) { device_.Retain(page); }
  void Release(PageId page) { device_.Release(page); }
  void Publish(PageId page, const Digest& name);
  void Unpublish(PageId page);
  void UnpublishAll();

  // Like Allocate and Publish, for a page whose contents the next batch will load.
  // REQUIRES: IsOnHost(name).
  PageId Load(const Digest& name);
  // The last batch that loads into `page`, or 0. Whoever reads or writes it must wait for that.
  uint64_t LastLoad(PageId page) const { return lead_ > 0 ? states_[page].last_load : 0; }

  // Adds the copies that are due. Every batch comes here, in turn.
  void FillBatch(TierBatch& batch);
  void NoteProgress(const TierProgress& progress);

 private:
  // Of a device page.
  struct State {
    uint64_t last_load = 0;
    uint32_t version = 0;  // Changes when the page is about to be written.
    bool saving = false;
  };

  struct Copy {
    uint64_t batch = 0;
    PageId device = kNoPage;
    PageId host = kNoPage;
    uint32_t version = 0;  // The copy is void once the device page has another.
    Digest name = {};      // Saves only.
  };

  void NoteWrite(PageId page);
  bool IsCurrent(const Copy& copy) const { return states_[copy.device].version == copy.version; }
  bool CanSave() const;
  // Starts a save, or counts as a use of the copy that the host already has.
  void Save(PageId page, TierBatch& batch);

  int32_t group_;
  PagePool device_;
  PagePool host_;
  int32_t lead_;  // How many of the pages next in line are kept saved. 0 without a tier.
  std::vector<State> states_;
  std::vector<PageId> just_published_;
  uint64_t next_batch_ = 1;
  std::vector<Copy> due_loads_;
  std::deque<Copy> loads_;  // Handed out and not finished, as are saves_.
  std::deque<Copy> saves_;
  int64_t saved_ = 0;
  int64_t loaded_ = 0;
  int64_t unsaved_ = 0;
};

}  // namespace quire
