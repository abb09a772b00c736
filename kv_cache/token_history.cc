#include "kv_cache/token_history.h"

#include <algorithm>
#include <utility>

namespace quire {

// A loop, where the default would recurse once for every run and overflow the stack.
TokenHistory::Run::~Run() {
  while (earlier.use_count() == 1) {
    const std::shared_ptr<Run> last = std::move(earlier);
    earlier = std::move(last->earlier);
  }
}

std::vector<TokenId> TokenHistory::All() const {
  std::vector<TokenId> all(size());
  auto end = std::ranges::copy_backward(open_, all.end()).out;
  for (const Run* run = newest_.get(); run != nullptr; run = run->earlier.get()) {
    end = std::ranges::copy_backward(run->tokens, end).out;
  }
  return all;
}

void TokenHistory::Close(int32_t count, const Digest& digest) {
  if (count == 0) return;
  const auto end = open_.begin() + count;
  auto run = std::make_shared<Run>();
  run->earlier = std::move(newest_);
  run->before = std::exchange(digest_, digest);
  run->tokens.assign(open_.begin(), end);
  newest_ = std::move(run);
  open_.erase(open_.begin(), end);
  closed_ += count;
  open_.shrink_to_fit();
}

void TokenHistory::Truncate(int32_t size) {
  while (closed_ > size) {
    const std::shared_ptr<Run> run = std::move(newest_);
    newest_ = run->earlier;
    digest_ = run->before;
    closed_ -= static_cast<int32_t>(run->tokens.size());
    if (closed_ < size) open_.assign(run->tokens.begin(), run->tokens.begin() + (size - closed_));
  }
  open_.resize(size - closed_);
}

}  // namespace quire
