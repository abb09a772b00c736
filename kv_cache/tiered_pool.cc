#include "kv_cache/tiered_pool.h"

#include <algorithm>
#include <iterator>

namespace quire {
namespace {

void Add(const PageCounts& counts, PageCounts& sum) {
  sum.total += counts.total;
  sum.in_use += counts.in_use;
  sum.cached += counts.cached;
  sum.free += counts.free;
}

}  // namespace

TieredPool::TieredPool(int32_t group, int32_t device_pages, int32_t host_pages)
    : group_(group),
      device_(device_pages),
      host_(host_pages),
      lead_(std::min(device_pages, host_pages / 2)) {}

void TieredPool::AddTo(CacheStats& stats) const {
  Add(stats.groups.emplace_back(device_.counts()), stats.pages);
  Add(host_.counts(), stats.host_pages);
  stats.evicted_pages += device_.evictions();
  stats.host_evicted_pages += host_.evictions();
  stats.saved_pages += saved_;
  stats.loaded_pages += loaded_;
  stats.unsaved_pages += unsaved_;
}

PageId TieredPool::Allocate() {
  if (lead_ == 0) return device_.Allocate();
  if (const PageId victim = device_.NextVictim(); victim != kNoPage) {
    if (!IsOnHost(device_.NameOf(victim))) ++unsaved_;
  }
  const PageId page = device_.Allocate();
  if (page == std::ssize(states_)) states_.emplace_back();
  NoteWrite(page);
  return page;
}

void TieredPool::Publish(PageId page, const Digest& name) {
  device_.Publish(page, name);
  if (lead_ == device_.capacity()) just_published_.push_back(page);
}

void TieredPool::Unpublish(PageId page) {
  device_.Unpublish(page);
  if (lead_ > 0) NoteWrite(page);
}

void TieredPool::UnpublishAll() {
  device_.UnpublishAll();
  host_.UnpublishAll();
  for (const Copy& save : saves_) {
    if (IsCurrent(save)) NoteWrite(save.device);
  }
}

void TieredPool::NoteWrite(PageId page) {
  ++states_[page].version;
  states_[page].saving = false;
}

PageId TieredPool::Load(const Digest& name) {
  const PageId source = host_.Find(name);
  host_.Retain(source);
  const PageId page = Allocate();
  device_.Publish(page, name);
  states_[page].last_load = next_batch_;
  due_loads_.push_back({next_batch_, page, source, states_[page].version});
  return page;
}

// The bound keeps the queue of copies short where pages are written faster than they are saved.
bool TieredPool::CanSave() const { return std::ssize(saves_) < lead_ && host_.available() > 0; }

void TieredPool::Save(PageId page, TierBatch& batch) {
  State& state = states_[page];
  if (state.saving) return;
  const Digest& name = device_.NameOf(page);
  if (const PageId kept = host_.Find(name); kept != kNoPage) {
    host_.Retain(kept);
    host_.Release(kept);
    return;
  }
  state.saving = true;
  saves_.push_back({batch.number, page, host_.Allocate(), state.version, name});
  batch.saves.push_back({group_, page, saves_.back().host});
}

void TieredPool::FillBatch(TierBatch& batch) {
  next_batch_ = batch.number + 1;
  for (const Copy& load : due_loads_) {
    if (IsCurrent(load)) {
      loads_.push_back(load);
      batch.loads.push_back({group_, load.device, load.host});
    } else {
      host_.Release(load.host);
    }
  }
  due_loads_.clear();
  while (CanSave()) {
    const PageId page = device_.NextInLine(lead_);
    if (page == kNoPage) break;
    Save(page, batch);
  }
  // Tails first, which is the order in which the tier should lose them.
  for (; !just_published_.empty(); just_published_.pop_back()) {
    const PageId page = just_published_.back();
    if (CanSave() && device_.IsPublished(page)) Save(page, batch);
  }
  constexpr int64_t kMargin = 3;
  batch.is_urgent |= kMargin * std::ssize(saves_) > std::min(lead_, device_.available());
}

void TieredPool::NoteProgress(const TierProgress& progress) {
  for (; !loads_.empty() && loads_.front().batch <= progress.loaded; loads_.pop_front()) {
    host_.Release(loads_.front().host);
    ++loaded_;
  }
  for (; !saves_.empty() && saves_.front().batch <= progress.saved; saves_.pop_front()) {
    const Copy& save = saves_.front();
    if (IsCurrent(save)) {
      states_[save.device].saving = false;
      host_.Publish(save.host, save.name);
      ++saved_;
    }
    host_.Release(save.host);
  }
}

}  // namespace quire
