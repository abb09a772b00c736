#include "quire/paged_kv_cache.h"

#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <string_view>
#include <thread>
#include <vector>

#include "kv_cache/hashes.h"
#include "kv_cache/token_history.h"
#include "quire/registry.h"
#include "tests/kv_cache/cache_test.h"
#include "tests/kv_cache/checked_cache.h"
#include "tests/kv_cache/test_backend.h"

namespace quire {
namespace {

using absl::StatusCode;

INSTANTIATE_TEST_SUITE_P(Backends, CacheTest, testing::Values("simulated", "cpu", "cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(CacheTest, EachQueuedStepKeepsItsOwnBatch) {
  CheckedCache cache = Make({TestGroup({0}, 600)});
  const SequenceId a = cache.Prefill(Count(0, 4));
  const SequenceId b = cache.Prefill(Count(1000, 899));
  const auto delay = [] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  ASSERT_EQ(backend_->device().Enqueue(delay, stream_->get()), kOk);
  ASSERT_EQ(cache.Step({{a, {7}}, {b, {8}}}), kOk);  // Lengths 5 and 900.
  ASSERT_EQ(cache.Truncate(b, 1), kOk);
  ASSERT_EQ(cache.Step({{a, Count(0, 695)}, {b, {9}}}), kOk);  // 700 and 2.
  // Enough to go round the staging memory more than once.
  for (int step = 0; step < 40; ++step) {
    ASSERT_EQ(cache.Step({{b, Count(step, 1 + step % 5)}, {a, {step}}}), kOk);
  }
}

TEST_P(CacheTest, APageIsKnownByItsWholePrefix) {
  CheckedCache cache = Make({TestGroup({0}, 8)});
  cache.Prefill(Count(1, 8));
  EXPECT_EQ(cache->Lookup({2, 1, 3, 4, 5, 6, 7, 8, 0}), 0);
  EXPECT_EQ(cache->Lookup({5, 6, 7, 8, 0}), 0);
  EXPECT_EQ(cache->Lookup(Count(1, 9)), 8);
  EXPECT_EQ(cache->Lookup(Count(1, 8)), 4) << "the last token is always computed";
}

TEST_P(CacheTest, ScopesDoNotShare) {
  CheckedCache cache = Make({TestGroup({0}, 8)});
  cache.Prefill(Count(1, 8), {.scope = {.salt = "x"}});
  const Tokens prompt = Count(1, 9);
  EXPECT_EQ(cache->Lookup(prompt, {.salt = "y"}), 0);
  EXPECT_EQ(cache->Lookup(prompt), 0);
  EXPECT_EQ(cache->Lookup(prompt, {.adapter = "x"}), 0);
  EXPECT_EQ(cache->Lookup(prompt, {.tenant = "x"}), 0);
  EXPECT_EQ(cache->Lookup(prompt, {.salt = "x"}), 8);
}

TEST_P(CacheTest, ForksCopyOnlyThePartialPage) {
  CheckedCache cache = Make({TestGroup({0, 1}, 4)});
  const SequenceId a = cache.Prefill(Count(1, 6));
  const SequenceId b = cache.Fork(a).value();
  ASSERT_EQ(cache.Step({{a, {101}}}), kOk);
  ASSERT_EQ(cache.Step({{b, {102}}}), kOk);
  EXPECT_EQ(cache->Stats().copied_pages, 1);
  EXPECT_EQ(cache->Stats().pages.in_use, 3);
  ASSERT_EQ(cache->Free(a), kOk);
  cache.Prefill(Count(50, 8));
  EXPECT_EQ(cache.Step({{b, {103}}}), kOk);
}

TEST_P(CacheTest, ACopyWithoutAFreePageFailsCleanly) {
  CheckedCache cache = Make({TestGroup({0, 1}, 3)});
  const SequenceId a = cache.Prefill(Count(1, 6));
  const SequenceId b = cache.Fork(a).value();
  const SequenceId other = cache.Prefill({50});
  const CacheStats before = cache->Stats();
  EXPECT_EQ(cache.Step({{a, {101}}}), Exhausted("1 more pages"));
  EXPECT_EQ(cache->Stats(), before);
  ASSERT_EQ(cache->Free(other), kOk);
  EXPECT_EQ(cache.Step({{a, {101}}}), kOk);
  EXPECT_EQ(cache.Step({{b, {102}}}), kOk);
}

TEST_P(CacheTest, RejectedDraftsAreNeverShared) {
  CheckedCache cache = Make({TestGroup({0}, 4)});
  for (int round = 0; round < 1000; ++round) {
    const SequenceId sequence = cache.Prefill(Count(1, 6));
    ASSERT_EQ(cache.Step({{sequence, Count(7, 5)}}, {1}), kOk);
    ASSERT_EQ(cache->Length(sequence).value(), 7);
    ASSERT_EQ(cache->Stats().pages.in_use, 2);
    ASSERT_EQ(cache->Lookup(Count(1, 11)), 4);
    ASSERT_EQ(cache->Free(sequence), kOk);
    cache.CheckOutputs();
  }
  EXPECT_EQ(cache->Stats().pages.in_use, 0);
}

TEST_P(CacheTest, APageIsSharedOnlyOnceEveryLayerIsCommitted) {
  CheckedCache cache = Make({TestGroup({0, 1}, 8)});
  const Tokens prompt = Count(1, 12);
  const SequenceId sequence = cache.Admit(prompt).value().sequence;
  ASSERT_EQ(cache.Step({{sequence, Count(1, 4)}}), kOk);
  const StepId step = cache.BeginStep({{sequence, Count(5, 8)}}).value();
  cache.Attend(step, 0);
  EXPECT_EQ(cache.Commit(step), Fails(StatusCode::kFailedPrecondition, "layer 1"));
  EXPECT_EQ(cache->Lookup(prompt), 4);
  ASSERT_EQ(cache->Abort(step), kOk);
  EXPECT_EQ(cache->Lookup(prompt), 4);
  EXPECT_EQ(cache->Length(sequence).value(), 4);
}

TEST_P(CacheTest, ASequenceFreedInAStepReturnsItsPagesOnceAfterIt) {
  CheckedCache cache = Make({TestGroup({0}, 8)});
  const SequenceId old = cache.Admit({}).value().sequence;
  const StepId step = cache.BeginStep({{old, Count(1, 10)}}).value();
  ASSERT_EQ(cache->Free(old), kOk);
  cache.Attend(step, 0);
  EXPECT_EQ(cache->Stats().pages.in_use, 3);
  ASSERT_EQ(cache->Abort(step), kOk);
  EXPECT_EQ(cache->Stats().pages, (PageCounts{.total = 8, .free = 8}));

  const SequenceId fresh = cache.Prefill(Count(20, 5));
  EXPECT_EQ(cache->Free(old), Fails(StatusCode::kNotFound, "sequence"));
  EXPECT_EQ(cache->Abort(step), Fails(StatusCode::kNotFound, "step"));
  EXPECT_EQ(cache.Step({{fresh, {1}}}), kOk);
  EXPECT_EQ(cache->Stats().pages, (PageCounts{.total = 8, .in_use = 2, .free = 6}));
}

TEST_P(CacheTest, APrefixIsEvictedTailFirst) {
  CheckedCache cache = Make({TestGroup({0}, 4)});
  const Tokens prompt = Count(1, 13);
  ASSERT_EQ(cache->Free(cache.Prefill(Count(1, 12))), kOk);
  EXPECT_EQ(cache->Lookup(prompt), 12);
  const SequenceId other = cache.Prefill(Count(50, 7));
  const Admission admission = cache.Admit(prompt).value();
  EXPECT_EQ(admission.cached_tokens, 8);
  EXPECT_EQ(cache.Step({{admission.sequence, {9}}}), Exhausted(""));
  EXPECT_EQ(cache.Step({{other, {1}}}), kOk);
}

TEST_P(CacheTest, PagesBehindAWindowAreNeverNeededAgain) {
  CheckedCache cache = Make({TestGroup({0}, 16), TestGroup({1}, 5, /*window_left=*/7)});
  const SequenceId sequence = cache.Admit({}).value().sequence;
  for (int first = 0; first < 40; first += 4) {
    ASSERT_EQ(cache.Step({{sequence, Count(first, 4)}}), kOk);
  }
  EXPECT_EQ(cache->Stats().groups[0].in_use, 10);
  EXPECT_EQ(cache->Stats().groups[1].in_use, 2);
  EXPECT_EQ(cache.Truncate(sequence, 10), Fails(StatusCode::kFailedPrecondition, "at least 39"));
  EXPECT_EQ(cache->Lookup(Count(0, 10)), 0) << "the full group alone has these pages";
  EXPECT_EQ(cache->Lookup(Count(0, 33)), 32) << "its window's pages are not evicted yet";
  cache.Prefill(Count(0, 33));
  ASSERT_EQ(cache.Truncate(sequence, 39), kOk);
  EXPECT_EQ(cache.Truncate(sequence, 0), kOk);
  EXPECT_EQ(cache.Step({{sequence, {5}}}), kOk);
}

TEST_P(CacheTest, TheLeastRecentlyUsedPrefixGoesFirst) {
  CheckedCache cache = Make({TestGroup({0}, 3)});
  for (const TokenId first : {10, 20, 10})
    ASSERT_EQ(cache->Free(cache.Prefill(Count(first, 5))), kOk);
  cache.Prefill(Count(30, 5));
  EXPECT_EQ(cache->Lookup(Count(10, 5)), 4);
  EXPECT_EQ(cache->Lookup(Count(20, 5)), 0);
}

TEST_P(CacheTest, APrefixComputedTwiceSurvivesTheLossOfTheFirstCopy) {
  CheckedCache cache = Make({TestGroup({0}, 3)});
  const SequenceId a = cache.Admit({}).value().sequence;
  const SequenceId b = cache.Admit({}).value().sequence;
  ASSERT_EQ(cache.Step({{a, Count(1, 4)}, {b, Count(1, 8)}}), kOk);
  ASSERT_EQ(cache->Free(a), kOk);
  cache.Prefill({50});
  ASSERT_EQ(cache->Free(b), kOk);
  EXPECT_EQ(cache->Lookup(Count(1, 9)), 8);
}

TEST_P(CacheTest, ASequenceCutInsideItsPromptIsFoundByItsNewTokens) {
  CheckedCache cache = Make({TestGroup({0}, 16)});
  const SequenceId sequence = cache.Prefill(Count(1, 16));
  ASSERT_EQ(cache.Step({{sequence, Count(17, 4)}}), kOk);
  ASSERT_EQ(cache.Truncate(sequence, 10), kOk);
  ASSERT_EQ(cache.Step({{sequence, Count(50, 7)}}), kOk);
  EXPECT_EQ(cache->Lookup(cache.tokens(sequence)), 16);
  EXPECT_EQ(cache->Lookup(Count(1, 21)), 8) << "its third page was written again";
  cache.Prefill(cache.tokens(sequence));
}

TEST_P(CacheTest, WorkKeepsItsOrderWhenTheStreamChanges) {
  const auto other = backend_->device().CreateStream().value();
  CheckedCache cache = Make({TestGroup({0}, 16)});
  const SequenceId sequence = cache.Prefill(Count(1, 9));
  for (int step = 0; step < 8; ++step) {
    cache.UseStream((step % 2 == 0 ? other : stream_)->get());
    ASSERT_EQ(cache.Step({{sequence, Count(step, 3)}}), kOk);
  }
}

TEST_P(CacheTest, ATableUpdateMaySpanSeveralUploads) {
  CacheOptions options = TestOptions({TestGroup({0}, 20000, /*window_left=*/3, /*page_size=*/1)});
  options.max_sequence_length = options.max_step_tokens = 20000;
  CheckedCache cache(*backend_, options, stream_->get());
  cache.Prefill(Count(0, 9000));
  EXPECT_EQ(cache->Stats().pages.in_use, 3);
}

TEST_P(CacheTest, LayersThatStoreNoKeysAreLeftOut) {
  CheckedCache cache = Make({TestGroup({3, 1}, 4)});
  const StepId step = cache.BeginStep({{cache.Admit({}).value().sequence, Count(1, 6)}}).value();
  cache.Attend(step, 1);
  cache.Attend(step, 3);
  EXPECT_EQ(cache->Attend(step, 2, {}), Invalid("in no group"));
  EXPECT_EQ(cache.Commit(step), kOk);
}

TEST_P(CacheTest, ATreeKeepsOnlyItsAcceptedPath) {
  CheckedCache cache = Make({TestGroup({0, 1}, 16), TestGroup({2}, 16, /*window_left=*/2)});
  const SequenceId tree = cache.Prefill(Count(1, 3));
  const SequenceId plain = cache.Fork(tree).value();
  // Every token of the path moves, and most of them to where another has just been.
  const Words mask = {0b1, 0b10, 0b110, 0b1110, 0b10110, 0b110110};
  const StepId step = cache.BeginStep({{tree, Count(10, 6), mask}, {plain, Count(20, 3)}}).value();
  cache.AttendAll(step);
  EXPECT_EQ(cache.Commit(step), Invalid("different branches"));
  EXPECT_EQ(cache.CommitPaths(step, {{2}, {}}), Invalid("paths[0][0] is 2, which is not a root"));
  EXPECT_EQ(cache.CommitPaths(step, {{1, 3}, {}}), Invalid("not a child"));
  EXPECT_EQ(cache.CommitPaths(step, {{1}, {0, 2}}), Invalid("paths[1][1] is 2"));
  EXPECT_EQ(cache.CommitPaths(step, {{6}, {}}), Invalid("tokens are 0 to 5"));
  EXPECT_EQ(cache.CommitPaths(step, {{1}}), Invalid("paths has 1"));
  ASSERT_EQ(cache.CommitPaths(step, {{1, 2, 4, 5}, {0, 1}}), kOk);
  ASSERT_EQ(cache.Step({{tree, {30}}, {plain, {31}}}), kOk);
  EXPECT_EQ(cache->Lookup({1, 2, 3, 11, 12, 14, 15, 30, 0}), 8);
  EXPECT_EQ(cache->Lookup({1, 2, 3, 10, 0}), 0);
}

TEST_P(CacheTest, ATreeMayHaveSixtyFourDrafts) {
  CheckedCache cache = Make({TestGroup({0}, 32)});
  const SequenceId sequence = cache.Prefill({1});
  Words star = {1};
  while (star.size() < 64) star.push_back(uint64_t{1} << star.size() | 1);
  const StepId step = cache.BeginStep({{sequence, Count(10, 64), star}}).value();
  cache.AttendAll(step);
  ASSERT_EQ(cache.CommitPaths(step, {{0, 63}}), kOk);
  EXPECT_EQ(cache->Stats().pages.in_use, 1);
  EXPECT_EQ(cache.Step({{sequence, {2}}}), kOk);
}

TEST(CacheFailureTest, AStepThatCannotBeScheduledLeavesNoTrace) {
  bool fail = false;
  const auto prepare = [&] { return fail ? absl::ResourceExhaustedError("memory") : kOk; };
  const auto backend = MakeTestBackend(TestDevice::kSimulatedGpu, {}, prepare).value();
  CheckedCache cache(*backend, TestOptions({TestGroup({0}, 8)}));
  const SequenceId child = cache.Fork(cache.Prefill(Count(1, 6))).value();
  fail = true;
  EXPECT_EQ(cache.Step({{child, Count(7, 5)}}), Exhausted("memory"));
  EXPECT_EQ(cache->Stats().pages.in_use, 2);
  EXPECT_EQ(cache->Stats().open_steps, 0);
  fail = false;
  EXPECT_EQ(cache.Step({{child, Count(7, 5)}}), kOk);
}

TEST(CacheFailureTest, BadCallsNameTheirField) {
  const auto backend = CreateBackend("reference").value();
  CheckedCache cache(*backend, TestOptions({TestGroup({0}, 8)}));
  const SequenceId a = cache.Prefill({1});
  const SequenceId b = cache.Prefill({2});
  EXPECT_EQ(cache.Step({}), Invalid("entries is empty"));
  EXPECT_EQ(cache.Step({{a, {1}}, {b, {}}}), Invalid("entries[1].tokens"));
  EXPECT_EQ(cache.Step({{a, {1}}, {a, {1}}}), Invalid("entries[1].sequence"));
  EXPECT_EQ(cache.Step({{a, Count(0, 1024)}}), Invalid("max_sequence_length is 1024"));
  EXPECT_EQ(cache.Step({{a, Count(0, 600)}, {b, Count(0, 600)}}), Invalid("max_step_tokens"));
  EXPECT_EQ(cache.Step({{SequenceId{}, {1}}}), Fails(StatusCode::kNotFound, "entries[0]"));
  EXPECT_EQ(cache.Admit(Count(0, 1025)).status(), Invalid("prompt has 1025"));
  EXPECT_EQ(cache.Truncate(a, 2), Invalid("length is 2"));
  EXPECT_EQ(cache.Step({{a, {1, 2}, {1}}}), Invalid("has 1 words for 2 tokens"));
  EXPECT_EQ(cache.Step({{a, {1, 2}, {0b11, 0b11}}}), Invalid("tree_mask[0] is 0x3"));
  EXPECT_EQ(cache.Step({{a, {1, 2, 3}, {0b1, 0b11, 0b110}}}), Invalid("tree_mask[2] is 0x6"));
  EXPECT_EQ(cache.Step({{a, {1}, {1}}, {b, Count(0, 65)}}), Invalid("entries[1].tokens has 65"));

  const StepId step = cache.BeginStep({{a, {3}}}).value();
  EXPECT_EQ(cache->Attend(step, 1, {}), Invalid("layer is 1"));
  EXPECT_EQ(cache->Attend(step, 0, {}), Invalid("append.keys"));
  EXPECT_EQ(cache.Fork(a).status(), Fails(StatusCode::kFailedPrecondition, "open step"));
  cache.Attend(step, 0);
  EXPECT_EQ(cache.Commit(step, {2}), Invalid("keep_counts[0] is 2"));
  EXPECT_EQ(cache.Commit(step, {1, 1}), Invalid("keep_counts has 2"));
  EXPECT_EQ(cache.Commit(step), kOk);
}

TEST(CacheFailureTest, BadOptionsNameTheirField) {
  const auto backend = CreateBackend("reference").value();
  const auto create = [&](std::vector<LayerGroup> groups) {
    return PagedKvCache::Create(*backend, TestOptions(std::move(groups))).status();
  };
  EXPECT_EQ(create({}), Invalid("groups.size()"));
  EXPECT_EQ(create({TestGroup({0}, 0)}), Invalid("groups[0].num_pages"));
  EXPECT_EQ(create({TestGroup({0}, 1), TestGroup({0}, 1)}), Invalid("groups[1].layers"));
  EXPECT_EQ(create({TestGroup({0}, 1), TestGroup({1}, 1, -1, 8)}), Invalid("page_size is 8"));
}

TEST(FitPagesTest, GivesWhatAWindowCannotUseToTheFullGroup) {
  CacheOptions options = TestOptions({TestGroup({0}, 0), TestGroup({1, 2}, 0, 7)});
  options.share_prefixes = false;
  EXPECT_EQ(PageBytes(options.groups[1]), 2048);
  ASSERT_EQ(FitPages(10 * 3072 + 100, options), kOk);
  EXPECT_EQ(options.groups[0].num_pages, 10);
  EXPECT_EQ(options.groups[1].num_pages, 10);
  ASSERT_EQ(FitPages(10 << 20, options), kOk);
  EXPECT_EQ(options.groups[1].num_pages, 2 * (8 * 4 + 256));
  EXPECT_EQ(options.groups[0].num_pages, 10240 - 2 * 576);
  EXPECT_EQ(FitPages(3000, options), Invalid("takes 3072"));
}

TEST(FitPagesTest, AWindowKeepsAsManyPrefixesAsTheFullGroup) {
  CacheOptions options = TestOptions({TestGroup({0}, 0), TestGroup({1, 2}, 0, 7)});
  ASSERT_EQ(FitPages(30 << 20, options), kOk);
  EXPECT_EQ(options.groups[0].num_pages, 10240);
  EXPECT_EQ(options.groups[1].num_pages, 10240);
}

TEST(CacheThreadsTest, AStepEndsWhileAnotherStepsKernelRuns) {
  bool block = false;
  std::promise<void> running;
  std::promise<void> ended;
  const auto hook = [&] {
    if (block) {
      running.set_value();
      ended.get_future().wait();
    }
    return kOk;
  };
  const auto backend = MakeTestBackend(TestDevice::kHost, hook).value();
  CheckedCache cache(*backend, TestOptions({TestGroup({0}, 8)}, /*host_pages=*/16));
  const auto admit = [&] { return cache.Admit({}).value().sequence; };
  const SequenceId drafting = admit();
  const StepId tree = cache.BeginStep({{drafting, Count(1, 3), {0b1, 0b11, 0b101}}}).value();
  const StepId aborted = cache.BeginStep({{admit(), {1}}}).value();
  const StepId slow = cache.BeginStep({{admit(), {1}}}).value();
  cache.Attend(tree, 0);
  block = true;
  std::jthread kernel([&] { cache.Attend(slow, 0); });
  running.get_future().wait();
  EXPECT_EQ(cache.CommitPaths(tree, {{0, 2}}), kOk);
  EXPECT_EQ(cache->Abort(aborted), kOk);
  ended.set_value();
  kernel.join();
  block = false;
  EXPECT_EQ(cache.Step({{drafting, {4}}}), kOk) << "its path was moved by a later call";
}

TEST(CacheThreadsTest, ThreadsShareOnePrefixAndLeakNothing) {
  const auto backend = CreateBackend("reference").value();
  CacheOptions options = TestOptions({TestGroup({0}, 32)});
  options.max_open_steps = 4;
  const auto cache = PagedKvCache::Create(*backend, options).value();
  const auto client = [&] {
    const std::vector<uint16_t> zeros(9 * 64);
    std::vector<uint16_t> output(9 * 64);
    const InputRows rows = DenseRows<const void>(zeros.data(), 1, 64);
    const AttendArgs args = {.query = rows,
                             .output = DenseRows<void>(output.data(), 1, 64),
                             .append = {.keys = rows, .values = rows}};
    const Tokens prompt = Count(0, 9);
    for (int round = 0; round < 200; ++round) {
      const auto [sequence, cached] = cache->Admit(prompt).value();
      const StepId step =
          cache->BeginStep({{sequence, absl::MakeSpan(prompt).subspan(cached)}}).value();
      EXPECT_EQ(cache->Attend(step, 0, args), kOk);
      EXPECT_EQ(cache->Commit(step), kOk);
      EXPECT_GE(cache->Stats().pages.in_use, 3);
      EXPECT_EQ(cache->Free(sequence), kOk);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) threads.emplace_back(client);
  threads.clear();
  EXPECT_EQ(cache->Stats().pages, (PageCounts{.total = 32, .cached = 2, .free = 30}));
}

// From `openssl mac SIPHASH`, with key bytes 0 to 15 over bytes counting from 0.
TEST(SipHashTest, MatchesAnotherImplementation) {
  const Digest counting = {.low = 0x0706050403020100, .high = 0x0f0e0d0c0b0a0908};
  std::vector<std::byte> body;
  EXPECT_EQ(SipHash128(counting, counting, body),
            (Digest{.low = 0xbb54b067caa4e26e, .high = 0x77052385bf1533fd}));
  for (int value = 16; value < 27; ++value) body.push_back(static_cast<std::byte>(value));
  EXPECT_EQ(SipHash128(counting, counting, body),
            (Digest{.low = 0xe4eaa669af48f2ab, .high = 0x94eb9e122febd3bf}));
}

// The values that xxHash's users test against.
TEST(ChecksumTest, IsXxh64) {
  const auto of = [](std::string_view text) { return Checksum(AsBytes(text)); };
  EXPECT_EQ(of(""), 0xef46db3751d8e999);
  EXPECT_EQ(of("a"), 0xd24ec4f1a98c6e5b);
  EXPECT_EQ(of("Nobody inspects the spammish repetition"), 0xfbcea83c8a378bf1);
}

TEST(TokenHistoryTest, CopiesOfALongHistoryDivergeAndEndWithoutRecursion) {
  TokenHistory history;
  for (TokenId token = 0; token < 200'000; ++token) {
    history.Append({token});
    history.Close(1, {});
  }
  TokenHistory copy = history;
  copy.Truncate(2);
  copy.Append({7});
  EXPECT_EQ(copy.All(), (Tokens{0, 1, 7}));
  EXPECT_EQ(history.All(), Count(0, 200'000));
}

}  // namespace
}  // namespace quire
