// Pages that leave the device and come back: through the host tier, and through an export.

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <iterator>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "kv_cache/block_manager.h"
#include "kv_cache/export_format.h"
#include "quire/paged_kv_cache.h"
#include "tests/kv_cache/cache_test.h"

namespace quire {
namespace {

// Leaves a prompt cached, with the tier's copies finished.
void Serve(CheckedCache& cache, const Tokens& prompt, const AdmitOptions& options = {}) {
  ASSERT_EQ(cache->Free(cache.Prefill(prompt, options)), kOk);
  ASSERT_EQ(cache->Synchronize(), kOk);
}

std::vector<LayerGroup> Hybrid(int32_t pages, int32_t page_size = 4) {
  return {TestGroup({0, 2}, pages, -1, page_size), TestGroup({1}, pages, 5, page_size)};
}

// ---- The host tier ----

TEST_P(CacheTest, AnEvictedPrefixComesBackFromTheHostInEveryGroup) {
  CheckedCache cache = Make(Hybrid(6), /*host_pages=*/32);
  Serve(cache, Count(1, 21), {.scope = {.tenant = "a"}});
  Serve(cache, Count(100, 24));
  EXPECT_EQ(cache->Lookup(Count(1, 22), {.tenant = "b"}), 0);
  Serve(cache, Count(1, 22), {.scope = {.tenant = "a"}});
  const CacheStats stats = cache->Stats();
  EXPECT_EQ(stats.host_tokens, 20);
  EXPECT_EQ(stats.loaded_pages, 5 + 2) << "the windowed group loads only its window";
  EXPECT_EQ(stats.saved_pages, 2 * (5 + 6));
  EXPECT_EQ(stats.unsaved_pages, 0);
  EXPECT_EQ(stats.host_pages, (PageCounts{.total = 64, .cached = 22, .free = 42}));
}

TEST_P(CacheTest, TheTierEvictsTheOldestTailFirst) {
  CheckedCache cache = Make({TestGroup({0}, 3)}, /*host_pages=*/8);
  for (const TokenId first : {100, 200, 300}) Serve(cache, Count(first, 12));
  EXPECT_EQ(cache->Lookup(Count(100, 13)), 8);
  EXPECT_EQ(cache->Lookup(Count(200, 13)), 12);
  EXPECT_EQ(cache->Stats().host_evicted_pages, 1);
}

TEST_P(CacheTest, ATierSmallerThanTheDeviceStillAddsRoom) {
  CheckedCache cache = Make({TestGroup({0}, 8)}, /*host_pages=*/6);
  for (TokenId first = 0; first < 1100; first += 100) Serve(cache, Count(first, 4));
  for (TokenId first = 0; first < 1100; first += 100) EXPECT_EQ(cache->Lookup(Count(first, 5)), 4);
  Serve(cache, Count(0, 5));
  EXPECT_EQ(cache->Stats().host_tokens, 4);
}

TEST_P(CacheTest, AHostHitWithoutRoomOnTheDeviceIsRefusedCleanly) {
  CheckedCache cache = Make({TestGroup({0}, 4)}, /*host_pages=*/16);
  Serve(cache, Count(1, 12));
  const SequenceId other = cache.Prefill(Count(100, 9));
  ASSERT_EQ(cache->Synchronize(), kOk);
  const CacheStats before = cache->Stats();
  EXPECT_EQ(cache.Admit(Count(1, 13)).status(), Exhausted("cached prefix needs 3"));
  EXPECT_EQ(cache->Stats(), before);
  ASSERT_EQ(cache->Free(other), kOk);
  cache.Prefill(Count(1, 13));
}

TEST_P(CacheTest, PagesStillOnTheirWayInCanBeCopiedExportedOrReused) {
  CheckedCache cache = Make({TestGroup({0, 1}, 6)}, /*host_pages=*/32);
  const auto admit_from_host = [&] {
    Serve(cache, Count(100, 24));
    const Admission admission = cache.Admit(Count(1, 9)).value();
    EXPECT_EQ(admission.cached_tokens, 8);
    return admission.sequence;
  };
  Serve(cache, Count(1, 8));

  SequenceId sequence = admit_from_host();
  const SequenceId fork = cache.Fork(sequence).value();
  ASSERT_EQ(cache.Truncate(fork, 6), kOk);
  ASSERT_EQ(cache.Step({{fork, {50}}}), kOk);
  cache.CheckOutputs();  // Before anything else waits for the loads, here and below.
  for (const SequenceId each : {sequence, fork}) ASSERT_EQ(cache->Free(each), kOk);

  sequence = admit_from_host();
  CheckedCache other = Make({TestGroup({0, 1}, 6)});
  ASSERT_EQ(other.Step({{other.Import(cache.Export(sequence).value()).value(), {9}}}), kOk);
  ASSERT_EQ(cache->Free(sequence), kOk);

  ASSERT_EQ(cache->Free(admit_from_host()), kOk);
  sequence = cache.Prefill(Count(200, 23));
  cache.CheckOutputs();
  ASSERT_EQ(cache->Synchronize(), kOk);
  EXPECT_EQ(cache.Step({{sequence, {1}}}), kOk) << "no late load has overwritten it";
}

TEST(HostTierTest, AStepDoesNotWaitForTheCopyOfAPageThatItEvicts) {
  const auto backend = MakeTestBackend(TestDevice::kSimulatedGpu).value();
  CheckedCache cache(*backend, TestOptions({TestGroup({0}, 2)}, /*host_pages=*/8));
  ASSERT_EQ(cache->Free(cache.Prefill(Count(1, 8))), kOk);
  cache.Prefill(Count(100, 7));
  cache.CheckOutputs();  // Runs all that the steps depend on.
  EXPECT_EQ(cache->Stats().host_pages.in_use, 2) << "the copies have not run";
  ASSERT_EQ(cache->Synchronize(), kOk);
  EXPECT_EQ(cache->Lookup(Count(1, 9)), 0) << "they read pages that had been written again";
  EXPECT_EQ(cache->Stats().unsaved_pages, 2);
}

TEST(HostTierTest, TheBookkeepingAloneFindsWhatTheTierWould) {
  BlockManager blocks(TestOptions({TestGroup({0}, 3)}, /*host_pages=*/16));
  for (const TokenId first : {0, 100, 0}) {
    const auto [sequence, cached] = blocks.Admit(Count(first, 12), {}).value();
    const StepId step = blocks.BeginStep({{sequence, Count(first + cached, 12 - cached)}})->step;
    ASSERT_EQ(blocks.Commit(step, {}), kOk);
    ASSERT_EQ(blocks.Free(sequence), kOk);
  }
  EXPECT_EQ(blocks.Stats().host_tokens, 8);
  EXPECT_EQ(blocks.Stats().host_pages.in_use, 0);
}

TEST(HostTierTest, ATierThatCannotWorkIsRefusedAtTheStart) {
  const auto backend = CreateBackend("reference").value();
  CacheOptions options = TestOptions({TestGroup({0}, 2)}, /*host_pages=*/1);
  EXPECT_EQ(PagedKvCache::Create(*backend, options).status(), Invalid("2048 bytes"));
  options.host_bytes = size_t{1} << 60;
  EXPECT_EQ(PagedKvCache::Create(*backend, options).status(), Exhausted("cannot be pinned"));
  options.share_prefixes = false;
  EXPECT_EQ(PagedKvCache::Create(*backend, options).status(), Invalid("share_prefixes is off"));
}

// ---- Exports ----

TEST_P(CacheTest, AnExportContinuesAtAnyPageSize) {
  CheckedCache source = Make(Hybrid(16));
  for (const int32_t page_size : {1, 4, 7, 64}) {
    for (const int length : {0, 3, 24, 30}) {
      const SequenceId sequence = source.Admit({}).value().sequence;
      ASSERT_EQ(length == 0 ? kOk : source.Step({{sequence, Count(1, length)}}), kOk);
      CheckedCache target = Make(Hybrid(64, page_size));
      const SequenceId imported = target.Import(source.Export(sequence).value()).value();
      ASSERT_EQ(target->Length(imported).value(), length);
      ASSERT_EQ(target.Step({{imported, Count(50, 9)}}), kOk);
      ASSERT_EQ(source->Free(sequence), kOk);
    }
  }
}

TEST_P(CacheTest, AnExportOfSeveralBlocksIsOfTheSequenceAsItWas) {
  const Tokens layers = Count(0, 128);  // 32 tokens to a block.
  CheckedCache source = Make({TestGroup(layers, 32)});
  const SequenceId sequence = source.Prefill(Count(1, 70));
  auto out = source->Export(sequence).value();
  ASSERT_EQ(source.Truncate(sequence, 65), kOk);
  ASSERT_EQ(source.Step({{sequence, Count(500, 3)}}), kOk);
  ASSERT_EQ(source->Free(sequence), kOk);
  CheckedCache::Exported exported = {{"", Count(1, 70)}, ReadAll(*out)};
  out = nullptr;
  EXPECT_EQ(source->Stats().pages.in_use, 0);

  CheckedCache target = Make({TestGroup(layers, 32, -1, /*page_size=*/5)});
  EXPECT_EQ(target.Step({{target.Import(exported).value(), {71}}}), kOk);
}

TEST_P(CacheTest, AnImportEntersItsOwnTenantAndQuotaUnderItsSalt) {
  CheckedCache cache = Make({TestGroup({0}, 16)});
  const auto exported = cache.Export(cache.Prefill(Count(1, 9), {.scope = {"a", "salt", "lora"}}));
  EXPECT_EQ(cache.Import(*exported, {"b"}).status(), Invalid("another adapter"));
  const auto quota = std::make_shared<PageQuota>(5);
  ASSERT_EQ(cache.Import(*exported, {"b", "lora", quota}).status(), kOk);
  EXPECT_EQ(cache.Import(*exported, {"b", "lora", quota}).status(), Exhausted("quota"));
  EXPECT_EQ(quota->used(), 3);
  EXPECT_EQ(cache->Lookup(Count(1, 9), {"b", "salt", "lora"}), 8);
  EXPECT_EQ(cache->Lookup(Count(1, 9), {"b", "", "lora"}), 0);
  EXPECT_EQ(cache->Lookup(Count(1, 9), {"", "salt", "lora"}), 0);
}

TEST_P(CacheTest, AWindowsHalfImportedPageIsNeitherSharedNorReturnedTo) {
  CheckedCache source = Make(Hybrid(32, /*page_size=*/1));
  CheckedCache target = Make(Hybrid(8, /*page_size=*/8));
  const SequenceId sequence = target.Import(*source.Export(source.Prefill(Count(1, 18)))).value();
  EXPECT_EQ(target->Lookup(Count(1, 17)), 0) << "its window needs positions 11 and 12";
  EXPECT_EQ(target.Truncate(sequence, 17),
            Fails(absl::StatusCode::kFailedPrecondition, "least 18"));
}

// Version 1 of the format, as it was first written. This file is never made again.
class StoredExportTest : public testing::Test {
 protected:
  static std::string Read() {
    std::ifstream file(QUIRE_EXPORTS "/version1.qkv", std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  // The status of an import that must change nothing.
  absl::Status Refusal(const std::string& bytes, const ImportOptions& options = {}) {
    const CacheStats before = cache_->Stats();
    const std::unique_ptr<SequenceImport> in = cache_->Import(options);
    absl::Status status = WriteAll(*in, bytes).status();
    EXPECT_EQ(in->Finish().status(), status);
    EXPECT_EQ(cache_->Stats(), before);
    return status;
  }

  const std::string bytes_ = Read();
  const std::unique_ptr<AttentionBackend> backend_ = CreateBackend("reference").value();
  CheckedCache cache_{*backend_, TestOptions(Hybrid(16, /*page_size=*/2))};
};

TEST_F(StoredExportTest, OpensWhole) {
  const SequenceId sequence = cache_.Import({{"salt", Count(1, 10)}, bytes_}).value();
  EXPECT_EQ(cache_->Lookup(Count(1, 11), {.salt = "salt"}, {{2, 3, "image"}}), 10);
  EXPECT_EQ(cache_.Step({{sequence, Count(11, 3)}}), kOk);
}

TEST_F(StoredExportTest, IsRefusedWhereverItIsCutOrCorrupted) {
  for (size_t place = 0; place < bytes_.size(); place += place < 256 ? 1 : 97) {
    ASSERT_EQ(Refusal(bytes_.substr(0, place)), Invalid("cut short"));
    std::string corrupted = bytes_;
    corrupted[place] ^= 4;
    ASSERT_EQ(Refusal(corrupted), Invalid(place < 8 ? "not an export" : "corrupted"));
  }
  EXPECT_EQ(Refusal(bytes_ + bytes_), Invalid("more follows"));
}

TEST_F(StoredExportTest, IsRefusedFromItsFirstBytesIfTooLargeOrOfALaterVersion) {
  std::string preamble = bytes_.substr(0, kPreambleBytes + kChecksumBytes);
  EXPECT_EQ(Refusal(preamble, {.max_bytes = bytes_.size() - 1}), Invalid("at most"));
  preamble[8] = 2;
  ChecksumChain().Seal({reinterpret_cast<std::byte*>(preamble.data()), preamble.size()});
  EXPECT_EQ(Refusal(preamble), Invalid("has version 2"));
}

TEST_F(StoredExportTest, IsRefusedByACacheThatCannotHoldIt) {
  const auto import_with = [&](auto change) {
    CacheOptions options = TestOptions(Hybrid(16));
    change(options);
    return WriteAll(*PagedKvCache::Create(*backend_, options).value()->Import(), bytes_).status();
  };
  EXPECT_EQ(import_with([](auto& o) { o.groups.pop_back(); }), Invalid("has 2 layer groups"));
  EXPECT_EQ(import_with([](auto& o) { o.groups[0].layers = {0}; }), Invalid("group of 2 layers"));
  EXPECT_EQ(import_with([](auto& o) { o.groups[0].config.key_dim = 32; }), Invalid("key_dim 64"));
  EXPECT_EQ(import_with([](auto& o) { o.groups[1].config.window.left = 6; }), Invalid("window"));
  EXPECT_EQ(import_with([](auto& o) { o.groups[1].config.kv_type = DType::kFloat8E4M3; }),
            Invalid("kv_type"));
  EXPECT_EQ(import_with([](auto& o) { o.max_sequence_length = 9; }), Invalid("has 10 tokens"));
  EXPECT_EQ(import_with([](auto& o) { o.groups[0].num_pages = 2; }), Exhausted("needs 3"));
  EXPECT_EQ(import_with([](auto& o) { std::swap(o.groups[0], o.groups[1]); }), kOk);
}

// ---- Bits ----

// Random queries, keys and values, under batch_invariant.
class BitsTest : public CacheTest {
 protected:
  static constexpr int32_t kLength = 300;
  static constexpr int32_t kFound = 288;

  std::unique_ptr<PagedKvCache> MakeCache(const AttentionConfig& shape, int32_t page_size) {
    LayerGroup group = {shape, {0, 1}, kLength / page_size + 1};
    group.config.page_size = page_size;
    group.config.batch_invariant = true;
    return PagedKvCache::Create(*backend_, TestOptions({group}, 4 * group.num_pages)).value();
  }

  // Appends positions `begin` to `end` of the prompt that `seed` stands for. Returns the output.
  std::vector<uint16_t> Run(PagedKvCache& cache, SequenceId sequence, int seed, int32_t begin,
                            int32_t end) {
    const AttentionConfig& config = cache.layer_config(0);
    const int64_t row = int64_t{config.query_heads} * config.key_dim;
    std::vector<uint16_t> inputs((kLength + 8) * row);
    std::minstd_rand random(seed);
    for (uint16_t& element : inputs) element = 0x3e00 | ((random() >> 8) & 0x81ff);
    std::vector<uint16_t> output(int64_t{end - begin} * config.query_heads * config.value_dim);
    Device& device = backend_->device();
    const Stream stream = stream_->get();
    const Buffer in = device.Allocate(2 * inputs.size()).value();
    const Buffer out = device.Allocate(2 * output.size()).value();
    EXPECT_EQ(device.Copy(in.get(), inputs.data(), 2 * inputs.size(), stream), kOk);
    const StepId step =
        cache.BeginStep({{sequence, Count(seed + begin, end - begin)}}, stream).value();
    for (const int32_t layer : {0, 1}) {
      const auto rows = [&](int shift) {
        return InputRows{in.get() + 2 * row * (begin + 3 * layer + shift), row, config.key_dim};
      };
      const AttendArgs args = {
          .query = rows(0),
          .output = DenseRows<void>(out.get(), config.query_heads, config.value_dim),
          .scale = 0.1F,
          .append = {.keys = rows(1), .values = config.latent ? InputRows() : rows(2)}};
      EXPECT_EQ(cache.Attend(step, layer, args, stream), kOk);
    }
    EXPECT_EQ(cache.Commit(step), kOk);
    EXPECT_EQ(device.Copy(output.data(), out.get(), 2 * output.size(), stream), kOk);
    EXPECT_EQ(cache.Synchronize(), kOk);
    return output;
  }

  void ExpectTheBitsOfARunThatNeverMoved(const AttentionConfig& shape) {
    const auto cache = MakeCache(shape, 16);
    const SequenceId stayed = cache->Admit({})->sequence;
    Run(*cache, stayed, 1, 0, kFound);
    const std::string bytes = ReadAll(*cache->Export(stayed).value());
    const std::vector<uint16_t> expected = Run(*cache, stayed, 1, kFound, kLength);
    ASSERT_EQ(cache->Free(stayed), kOk);

    const SequenceId evicting = cache->Admit({})->sequence;
    Run(*cache, evicting, 1000, 0, kLength);
    ASSERT_EQ(cache->Free(evicting), kOk);
    const SequenceId loaded = cache->Admit(Count(1, kLength))->sequence;
    ASSERT_EQ(cache->Stats().host_tokens, kFound);
    EXPECT_EQ(Run(*cache, loaded, 1, kFound, kLength), expected);

    for (const int32_t page_size : {1, 64}) {
      const auto other = MakeCache(shape, page_size);
      const SequenceId imported = WriteAll(*other->Import(), bytes).value().sequence;
      EXPECT_EQ(Run(*other, imported, 1, kFound, kLength), expected) << "page size " << page_size;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Backends, BitsTest, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(BitsTest, AreKeptByGroupedHeads) {
  AttentionConfig shape = {.query_heads = 4, .kv_heads = 2, .key_dim = 128, .value_dim = 128};
  ExpectTheBitsOfARunThatNeverMoved(shape);
  shape.kv_type = DType::kFloat8E4M3;
  shape.window.left = 100;
  ExpectTheBitsOfARunThatNeverMoved(shape);
}

TEST_P(BitsTest, AreKeptByALatentCache) {
  ExpectTheBitsOfARunThatNeverMoved(
      {.query_heads = 2, .kv_heads = 1, .key_dim = 576, .value_dim = 512, .latent = true});
}

}  // namespace
}  // namespace quire
