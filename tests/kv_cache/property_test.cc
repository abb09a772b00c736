// Random calls, with every outcome predicted or bounded by a model that knows nothing of pools.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/kv_cache/checked_cache.h"
#include "tests/kv_cache/test_backend.h"

namespace quire {
namespace {

constexpr int kMaxLength = 48;

CacheOptions WithPageSize(CacheOptions options, int32_t page_size) {
  for (LayerGroup& group : options.groups) {
    group.config.page_size = page_size;
    group.num_pages = 100;
  }
  options.host_bytes = 0;
  return options;
}

// Any call may start or notice the tier's copies.
CacheStats WithoutCopies(CacheStats stats) {
  stats.host_pages = {};
  stats.saved_pages = stats.loaded_pages = stats.host_evicted_pages = 0;
  return stats;
}

class RandomCalls {
 public:
  explicit RandomCalls(int seed)
      : random_(seed),
        page_size_(1 + seed % 4),
        cache_(*backend_, MakeOptions(seed)),
        elsewhere_(*backend_, WithPageSize(cache_->options(), page_size_ + 1 + seed % 3)) {}

  void CallOnce() {
    const CacheStats before = cache_->Stats();
    // A call that must be refused is made like any other.
    const absl::Status status = RandomCall();
    if (!status.ok()) {
      ASSERT_EQ(WithoutCopies(cache_->Stats()), WithoutCopies(before)) << "after " << status;
    }
    CheckPages();
  }

  void Finish() {
    for (const auto& [step, unused] : steps_) ASSERT_TRUE(cache_->Abort(step).ok());
    for (const auto& [id, sequence] : sequences_) ASSERT_EQ(cache_->Free(id).ok(), !sequence.freed);
    ASSERT_TRUE(cache_->Synchronize().ok());
    EXPECT_EQ(cache_->Stats().pages.in_use, 0);
    EXPECT_EQ(cache_->Stats().host_pages.in_use, 0);
    EXPECT_EQ(cache_->Stats().sequences, 0);
    EXPECT_EQ(elsewhere_->Stats().pages.in_use, 0);
    EXPECT_EQ(quota_->used(), 0);
  }

  int imports() const { return imports_; }
  int moved_drafts() const { return moved_drafts_; }
  CacheStats stats() { return cache_->Stats(); }

 private:
  struct Sequence {
    std::string tenant;
    std::string salt;
    int longest = 0;  // Since it was last empty. Its windows have moved this far.
    int pending = 0;  // Tokens in an open step.
    bool freed = false;
    bool dropped = false;  // It was alive at a DropPrefixes.
    bool imported = false;
  };

  struct Step {
    std::vector<CheckedCache::Append> appends;
    int layers_written = 0;
  };

  using Prefix = std::tuple<std::string, std::string, Tokens>;  // Under a tenant and a salt.

  int Below(int64_t bound) { return static_cast<int>(random_() % bound); }
  int PagesFor(int tokens) const { return (tokens + page_size_ - 1) / page_size_; }
  int Length(SequenceId id) const { return static_cast<int>(cache_.tokens(id).size()); }

  CacheOptions MakeOptions(int seed) {
    const auto group = [&](std::vector<int32_t> layers, int window) {
      return TestGroup(std::move(layers), PagesFor(seed % 5 == 0 ? 4000 : 50 + Below(60)), window,
                       page_size_);
    };
    // No tier, one smaller than the device, and one that keeps everything.
    const int host_pages = std::array{0, 0, PagesFor(40), PagesFor(40), 600, 600, 600}[seed % 7];
    if (seed % 3 == 0) return TestOptions({group({0, 1}, -1)}, host_pages);
    if (seed % 3 == 1) return TestOptions({group({1}, -1), group({0}, Below(9))}, host_pages);
    return TestOptions({group({0}, Below(9)), group({1}, Below(9))}, host_pages);
  }

  Words RandomTree(int count) {
    Words mask;
    for (int token = 0; token < count; ++token) {
      const int parent = token - 1 - Below(3);
      mask.push_back(uint64_t{1} << token | (parent < 0 ? 0 : mask[parent]));
    }
    return mask;
  }

  // The way to a random token, or to none.
  std::vector<int32_t> RandomPath(const CheckedCache::Append& append) {
    const int end = Below(std::ssize(append.tokens) + 1);
    std::vector<int32_t> path;
    for (int token = 0; token < end; ++token) {
      if (!append.tree_mask.empty() && (append.tree_mask[end - 1] >> token & 1) == 0) continue;
      moved_drafts_ += token != std::ssize(path) ? 1 : 0;
      path.push_back(token);
    }
    return path;
  }

  // Two tokens, one of them rare, so that prefixes often meet.
  Tokens RandomTokens(int count) {
    Tokens tokens(count);
    for (TokenId& token : tokens) token = Below(8) == 0 ? 1 : 0;
    return tokens;
  }

  template <typename Map>
  auto Pick(Map& map) {
    return std::next(map.begin(), Below(std::ssize(map)));
  }

  int FirstPage(const LayerGroup& group, int position) const {
    const int left = group.config.window.left;
    return left < 0 ? 0 : std::max(position - left, 0) / page_size_;
  }

  absl::Status RandomCall() {
    if (Below(500) == 0) return DropPrefixes();
    if (Below(12) == 0) return cache_->Synchronize();  // Copies finish only when they are awaited.
    if (Below(12) == 0) cache_.CheckOutputs();         // Which lets the steps run before them.
    const int choice = Below(21);
    if (sequences_.empty() || choice < 2) return Admit();
    if (choice < 3) return Fork();
    if (choice < 4) return Truncate();
    if (choice < 7) return Free();
    if (choice == 20) return Below(2) == 0 ? Travel() : Admit();
    if (steps_.empty() || choice < 10) return BeginStep();
    return AdvanceStep();
  }

  std::string RandomTenant() { return Below(5) == 0 ? "tenant" : ""; }

  // Often one that was computed before, perhaps long ago.
  Prefix RandomPrompt() {
    if (committed_.empty() || Below(2) == 0) {
      return {RandomTenant(), Below(4) == 0 ? "salt" : "", RandomTokens(Below(kMaxLength))};
    }
    auto [tenant, salt, tokens] = *Pick(committed_);
    tokens.push_back(0);
    return {Below(4) == 0 ? RandomTenant() : tenant, salt, tokens};
  }

  // The pages that the tightest group could give.
  int64_t Room() {
    int64_t room = 1 << 30;
    for (const PageCounts& pages : cache_->Stats().groups) {
      room = std::min(room, pages.free + pages.cached);
    }
    return room;
  }

  absl::Status Admit() {
    const auto [tenant, salt, prompt] = RandomPrompt();
    int ever_committed = 0;
    for (int length = page_size_; length < std::ssize(prompt); length += page_size_) {
      if (committed_.contains({tenant, salt, {prompt.begin(), prompt.begin() + length}})) {
        ever_committed = length;
      }
    }
    const int expected = cache_->Lookup(prompt, {tenant, salt});
    EXPECT_LE(expected, ever_committed);
    const CacheStats stats = cache_->Stats();
    const bool has_tier = stats.host_pages.total > 0;
    const int64_t lost =
        has_tier ? stats.unsaved_pages + stats.host_evicted_pages : stats.evicted_pages;
    if (lost == 0 && knows_the_index_) {
      EXPECT_EQ(expected, ever_committed);
    }
    const auto admission = cache_.Admit(prompt, {.scope = {tenant, salt}, .quota = quota_});
    if (!has_tier || PagesFor(expected) <= Room()) {
      EXPECT_EQ(admission.ok(), HasRoomForASequence());
    }
    if (!admission.ok()) return admission.status();
    EXPECT_EQ(admission->cached_tokens, expected);
    sequences_[admission->sequence] = {.tenant = tenant, .salt = salt, .longest = expected};
    return absl::OkStatus();
  }

  absl::Status DropPrefixes() {
    cache_->DropPrefixes();
    committed_.clear();
    for (auto& [id, sequence] : sequences_) sequence.dropped = true;
    return absl::OkStatus();
  }

  // Sends a sequence to a cache of another page size, and back into some tenant.
  absl::Status Travel() {
    auto [id, sequence] = *Pick(sequences_);
    const auto outward = cache_.Export(id);
    EXPECT_EQ(outward.ok(), sequence.pending == 0);
    if (!outward.ok()) return outward.status();
    const SequenceId away = elsewhere_.Import(*outward).value();
    CheckedCache::Exported homeward = elsewhere_.Export(away).value();
    EXPECT_TRUE(elsewhere_->Free(away).ok());

    const bool cut_short = Below(4) == 0;
    if (cut_short) homeward.bytes.resize(Below(std::ssize(homeward.bytes)));
    const bool fits = HasRoomForASequence() && PagesFor(Length(id)) <= Room();
    sequence.tenant = RandomTenant();
    const auto back = cache_.Import(homeward, {.tenant = sequence.tenant, .quota = quota_});
    EXPECT_TRUE(back.ok() ? !cut_short : cut_short || !fits) << back.status();
    if (!back.ok()) return absl::OkStatus();  // It may have evicted. CheckPages finds a leak.
    sequence.imported = true;
    sequence.longest = 0;
    sequences_[*back] = sequence;
    EndStepOf(*back);
    knows_the_index_ &= std::ranges::all_of(cache_->options().groups, [](const LayerGroup& group) {
      return group.config.window.left < 0;
    });
    ++imports_;
    return absl::OkStatus();
  }

  bool HasRoomForASequence() { return std::ssize(sequences_) < cache_->options().max_sequences; }

  absl::Status Fork() {
    const auto [id, sequence] = *Pick(sequences_);
    const auto child = cache_.Fork(id);
    EXPECT_EQ(child.ok(), sequence.pending == 0 && HasRoomForASequence());
    if (child.ok()) sequences_[*child] = sequence;
    return child.status();
  }

  absl::Status Truncate() {
    auto& [id, sequence] = *Pick(sequences_);
    const int length = Below(Length(id) + 2);
    bool possible = sequence.pending == 0 && length <= Length(id);
    for (const LayerGroup& group : cache_->options().groups) {
      possible &= length == 0 || FirstPage(group, length) == FirstPage(group, sequence.longest);
    }
    absl::Status status = cache_.Truncate(id, length);
    // An import may lack the first rows of its first page.
    EXPECT_TRUE(status.ok() ? possible : !possible || sequence.imported) << status;
    if (status.ok() && length == 0) sequence.longest = 0;
    knows_the_index_ &= !status.ok() || length % page_size_ == 0;
    return status;
  }

  absl::Status Free() {
    const auto chosen = Pick(sequences_);
    absl::Status status = cache_->Free(chosen->first);
    EXPECT_EQ(status.ok(), !chosen->second.freed);
    chosen->second.freed = true;
    if (chosen->second.pending == 0) sequences_.erase(chosen);
    return status;
  }

  absl::Status BeginStep() {
    std::vector<CheckedCache::Append> appends;
    bool valid = true;
    int least_pages = 0;
    for (const auto& [id, sequence] : sequences_) {
      if (Below(sequence.pending > 0 ? 20 : 2) > 0 || Length(id) > kMaxLength) continue;
      const int count = 1 + Below(Below(2) == 0 ? 2 : 14);
      appends.push_back({id, RandomTokens(count), Below(6) == 0 ? RandomTree(count) : Words()});
      valid &= sequence.pending == 0;
      least_pages += PagesFor(Length(id) + count) - PagesFor(Length(id));
    }
    std::ranges::shuffle(appends, random_);
    valid &= !appends.empty() && std::ssize(steps_) < cache_->options().max_open_steps;
    const int64_t room = Room();

    const auto step = cache_.BeginStep(appends);
    if (!step.ok()) {
      // Each entry may also need one copy.
      EXPECT_TRUE(!valid || least_pages + std::ssize(appends) > room) << step.status();
      return step.status();
    }
    EXPECT_TRUE(valid && least_pages <= room);
    for (const auto& append : appends) sequences_[append.sequence].pending = append.tokens.size();
    steps_[*step] = {.appends = appends};
    return absl::OkStatus();
  }

  absl::Status Commit(StepId id, const Step& step) {
    std::vector<std::vector<int32_t>> paths;
    std::vector<int32_t> keep;
    bool has_tree = false;
    for (const auto& append : step.appends) {
      paths.push_back(RandomPath(append));
      keep.push_back(static_cast<int32_t>(paths.back().size()));
      has_tree |= !append.tree_mask.empty();
    }
    if (has_tree) return cache_.CommitPaths(id, paths);
    return Below(3) == 0 ? cache_.Commit(id, keep) : cache_.Commit(id);
  }

  absl::Status AdvanceStep() {
    const auto chosen = Pick(steps_);
    auto& [id, step] = *chosen;
    const bool complete = step.layers_written == cache_->num_layers();
    if (!complete && Below(8) > 0) {
      cache_.Attend(id, step.layers_written++);
      return absl::OkStatus();
    }
    if (Below(4) == 0) {
      EXPECT_TRUE(cache_->Abort(id).ok());
    } else {
      absl::Status status = Commit(id, step);
      EXPECT_EQ(status.ok(), complete);
      if (!status.ok()) return status;
    }
    for (const auto& append : step.appends) EndStepOf(append.sequence);
    steps_.erase(chosen);
    return absl::OkStatus();
  }

  void EndStepOf(SequenceId id) {
    Sequence& sequence = sequences_[id];
    sequence.pending = 0;
    sequence.longest = std::max(sequence.longest, Length(id));
    for (int pages = 1; !sequence.dropped && pages * page_size_ <= Length(id); ++pages) {
      committed_.insert(PrefixOf(id, pages));
    }
    if (sequence.freed) sequences_.erase(id);
  }

  Prefix PrefixOf(SequenceId id, int pages) {
    const Tokens& tokens = cache_.tokens(id);
    const int length = std::min(pages * page_size_, Length(id));
    return {sequences_[id].tenant, sequences_[id].salt, {tokens.begin(), tokens.begin() + length}};
  }

  // The pages in use are at least the distinct contents held, and at most one for each holder.
  void CheckPages() {
    const CacheStats stats = cache_->Stats();
    int64_t held_in_all_groups = 0;
    for (size_t index = 0; index < stats.groups.size(); ++index) {
      std::set<Prefix> full_pages;
      int64_t held = 0;
      int64_t copy_sources = 0;
      for (const auto& [id, sequence] : sequences_) {
        const int first = FirstPage(cache_->options().groups[index], sequence.longest);
        held += PagesFor(Length(id) + sequence.pending) - first;
        copy_sources += sequence.pending > 0 ? 1 : 0;
        for (int page = first; page < Length(id) / page_size_; ++page) {
          full_pages.insert(PrefixOf(id, page + 1));
        }
      }
      const PageCounts& pages = stats.groups[index];
      ASSERT_EQ(pages.in_use + pages.cached + pages.free, pages.total);
      ASSERT_GE(pages.in_use, std::ssize(full_pages));
      ASSERT_LE(pages.in_use, held + copy_sources);
      held_in_all_groups += held;
    }
    if (steps_.empty()) {
      ASSERT_EQ(quota_->used(), held_in_all_groups);
    }
    for (const auto& [id, sequence] : sequences_) {
      ASSERT_EQ(cache_->Length(id).value_or(-1), sequence.freed ? -1 : Length(id));
    }
  }

  std::mt19937 random_;
  const int page_size_;
  std::unique_ptr<AttentionBackend> backend_ = MakeTestBackend(TestDevice::kSimulatedGpu).value();
  CheckedCache cache_;
  CheckedCache elsewhere_;
  std::shared_ptr<PageQuota> quota_ = std::make_shared<PageQuota>(1 << 30);
  std::map<SequenceId, Sequence> sequences_;
  std::map<StepId, Step> steps_;
  std::set<Prefix> committed_;
  // Until a truncation into a page, which may then leave the index, or the import of a window.
  bool knows_the_index_ = true;
  int imports_ = 0;
  int moved_drafts_ = 0;
};

TEST(CachePropertyTest, AgreesWithANaiveModel) {
  CacheStats reached;
  int imports = 0;
  int moved_drafts = 0;
  for (int seed = 0; seed < 42 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomCalls calls(seed);
    for (int call = 0; call < 900 && !HasFailure(); ++call) calls.CallOnce();
    calls.Finish();
    reached.cached_tokens += calls.stats().cached_tokens;
    reached.evicted_pages += calls.stats().evicted_pages;
    reached.copied_pages += calls.stats().copied_pages;
    reached.loaded_pages += calls.stats().loaded_pages;
    reached.host_evicted_pages += calls.stats().host_evicted_pages;
    reached.unsaved_pages += calls.stats().unsaved_pages;
    imports += calls.imports();
    moved_drafts += calls.moved_drafts();
  }
  EXPECT_GT(reached.loaded_pages, 500);
  EXPECT_GT(reached.host_evicted_pages, 100);
  EXPECT_GT(reached.unsaved_pages, 10);
  EXPECT_GT(imports, 100);
  EXPECT_GT(moved_drafts, 100);
  EXPECT_GT(reached.cached_tokens, 1000);
  EXPECT_GT(reached.evicted_pages, 1000);
  EXPECT_GT(reached.copied_pages, 50);
}

TEST(PageQuotaTest, LimitsEachHolderWhateverIsShared) {
  const auto backend = MakeTestBackend(TestDevice::kSimulatedGpu).value();
  CheckedCache cache(*backend, TestOptions({TestGroup({0}, 16)}));
  const auto quota = std::make_shared<PageQuota>(3);
  const SequenceId first = cache.Prefill(Count(0, 8), {.quota = quota});
  EXPECT_TRUE(absl::IsResourceExhausted(cache.Fork(first).status()));
  EXPECT_TRUE(absl::IsResourceExhausted(cache.Admit(Count(0, 9), {.quota = quota}).status()));
  EXPECT_TRUE(absl::IsResourceExhausted(cache.Step({{first, Count(8, 5)}})));
  EXPECT_TRUE(cache.Step({{first, Count(8, 4)}}).ok());
  EXPECT_EQ(quota->used(), 3);
  cache.Prefill(Count(0, 30));
  EXPECT_EQ(quota->used(), 3);
}

}  // namespace
}  // namespace quire
