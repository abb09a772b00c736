#include "kv_cache/page_pool.h"

#include <iterator>
#include <utility>

namespace quire {

PageCounts PagePool::counts() const {
  return {.total = capacity_, .in_use = in_use_, .cached = cached_, .free = free_pages()};
}

PageId PagePool::NextInLine(int32_t lead) {
  const PageId page = unannounced_;
  if (page == kNoPage || free_pages() + announced_ >= lead) return kNoPage;
  pages_[page].announced = true;
  ++announced_;
  unannounced_ = pages_[page].newer;
  return page;
}

PageId PagePool::Allocate() {
  PageId page = kNoPage;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(pages_) < capacity_) {
    page = static_cast<PageId>(pages_.size());
    pages_.emplace_back();
  } else {
    page = oldest_;
    Unlink(page);
    Unpublish(page);
    ++evictions_;
  }
  pages_[page] = {.references = 1};
  ++in_use_;
  return page;
}

void PagePool::Retain(PageId page) {
  if (pages_[page].references++ > 0) return;
  Unlink(page);
  ++in_use_;
}

void PagePool::Release(PageId page) {
  if (pages_[page].named) Publish(page, pages_[page].digest);
  if (--pages_[page].references > 0) return;
  --in_use_;
  if (pages_[page].published) {
    LinkAsNewest(page);
  } else {
    free_.push_back(page);
  }
}

PageId PagePool::Find(const Digest& digest) const {
  const auto found = index_.find(digest);
  return found == index_.end() ? kNoPage : found->second;
}

void PagePool::Publish(PageId page, const Digest& digest) {
  if (pages_[page].published) return;
  pages_[page].digest = digest;
  pages_[page].named = true;
  if (const auto [entry, is_new] = index_.try_emplace(digest, page); !is_new) {
    const PageId twin = entry->second;
    if (pages_[twin].references > 0) return;
    Unlink(twin);
    pages_[twin].published = false;
    free_.push_back(twin);
    entry->second = page;
  }
  pages_[page].published = true;
}

void PagePool::Unpublish(PageId page) {
  if (pages_[page].published) index_.erase(pages_[page].digest);
  pages_[page].named = false;
  pages_[page].published = false;
}

void PagePool::UnpublishAll() {
  while (oldest_ != kNoPage) {
    free_.push_back(oldest_);
    Unlink(oldest_);
  }
  for (Page& page : pages_) page.named = page.published = false;
  index_.clear();
}

void PagePool::LinkAsNewest(PageId page) {
  pages_[page].older = newest_;
  pages_[page].newer = kNoPage;
  (newest_ == kNoPage ? oldest_ : pages_[newest_].newer) = page;
  newest_ = page;
  if (unannounced_ == kNoPage) unannounced_ = page;
  ++cached_;
}

void PagePool::Unlink(PageId page) {
  Page& node = pages_[page];
  if (std::exchange(node.announced, false)) --announced_;
  if (unannounced_ == page) unannounced_ = node.newer;
  (node.older == kNoPage ? oldest_ : pages_[node.older].newer) = node.newer;
  (node.newer == kNoPage ? newest_ : pages_[node.newer].older) = node.older;
  --cached_;
}

}  // namespace quire
