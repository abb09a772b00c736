#include "bench/harness/workload.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "bench/harness/case_layout.h"
#include "bench/harness/peers.h"
#include "bench/harness/selection.h"

namespace quire {
namespace {

using testing::HasSubstr;

Workload BuiltIn(const std::string& name) {
  return SelectWorkloads({.filter = "^" + name + "$"}).value().at(0);
}

// The expected counts are those recorded with the peers' times.
TEST(WorkloadTest, CountsBytesAndFlopsAsThePeersDid) {
  EXPECT_EQ(BytesMoved(BuiltIn("gqa-q4-b64-k4096")), 1077936128);
  EXPECT_EQ(Flops(BuiltIn("gqa-q4-b64-k4096")), 17173577728);
  EXPECT_EQ(BytesMoved(BuiltIn("mla-h16-b1-k256")), 329728);
  EXPECT_EQ(Flops(BuiltIn("prefill-s2048")), 34376515584);
  EXPECT_EQ(BytesMoved(BuiltIn("prefix-b64-p8192")), 101711872);
  EXPECT_EQ(BytesMoved(BuiltIn("fp8-b64-k4096")), 537919488);
}

TEST(WorkloadTest, CountsOnlyTheKeysThatASelectionLists) {
  EXPECT_EQ(BytesMoved(BuiltIn("top2048-656-h64-b64")), 94896128);
  EXPECT_EQ(Flops(BuiltIn("top2048-656-h64-b64")), 18253611008);
  EXPECT_EQ(Flops(BuiltIn("index-h64-q4096-k32768")), 2061617856512);
}

TEST(WorkloadTest, KeysBehindAWindowAreNoWork) {
  EXPECT_EQ(Flops(BuiltIn("window-b64-k32768")), Flops(BuiltIn("gqa-b64-k4096")));
  EXPECT_EQ(BytesMoved(BuiltIn("window-b64-k32768")), BytesMoved(BuiltIn("gqa-b64-k4096")));
}

TEST(WorkloadTest, EveryScoredCaseHasRecordedPeers) {
  const std::vector<Workload> scored = SelectWorkloads({.suites = {kScoredSuites}}).value();
  for (const char* device : {"NVIDIA H200", "NVIDIA H100 80GB HBM3"}) {
    const auto peers = BestRecordedPeers(device);
    EXPECT_EQ(peers.size(), scored.size());
    for (const Workload& workload : scored) EXPECT_GT(peers.at(workload.name).us, 0);
  }
  EXPECT_EQ(BestRecordedPeers("NVIDIA H200").at("gqa-b1-k256").peer, "xqa");
  EXPECT_TRUE(BestRecordedPeers("NVIDIA H100 PCIe").empty());
}

TEST(WorkloadTest, BuiltInNamesAreDistinctAndBaselinesComeFirst) {
  const std::vector<Workload> all = SelectWorkloads({}).value();
  std::set<std::string> names = {""};
  for (const Workload& workload : all) {
    EXPECT_TRUE(names.contains(workload.baseline)) << workload.name;
    EXPECT_TRUE(names.insert(workload.name).second) << workload.name;
  }
}

TEST(WorkloadTest, ABadFieldIsNamed) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("heads_kv": 3)", "heads_q 8 must be a multiple of heads_kv 3"},
      {R"("heads_kv": "2")", R"(heads_kv is "2"; it must be a whole number)"},
      {R"("page": 0)", "page is 0"},
      {R"("page": 1.5)", "page is 1.5"},
      {R"("page": 99999999999)", "page is 99999999999"},
      {R"("batch": 2000000000)", "batch is 2000000000"},
      {R"("batch": 3, "q_len": [1, 2])", "q_len is an array of 2"},
      {R"("batch": 99999, "kv_len": 999999)", "the sum of kv_len"},
      {R"("softcap": 30)", R"(unknown field "softcap")"},
      {R"("soft_cap": -1)", "soft_cap is -1"},
      {R"("dtype": "int4")", "dtype: \"int4\""},
      {R"("layout": "flat")", "use one of paged, latent, ragged"},
      {R"("layout": "latent", "dim_v": 128)", "dim_v is 128"},
      {R"("window": [-2, 0])", "window's left is -2"},
      {R"("shared_prefix": 8)", "whole number of pages"},
      {R"("shared_prefix": 32, "append": true)", "the shared prefix is 32"},
      {R"("prefix_levels": [{"tokens": 16}, {"tokens": 32}])", "the shared prefix is 48"},
      {R"("prefix_levels": [{"tokens": 16, "groups": 0}])", "groups is 0"},
      {R"("prefix_levels": [{"tokens": 16, "but": 2}])", "but is 2"},
      {R"("prefix_levels": [{"token": 16}])", R"(in prefix_levels, unknown field "token")"},
      {R"("prefix_levels": [16])", "a list of up to 8 objects"},
      {R"("prefix_levels": [{"tokens": 16}], "shared_prefix": 16)", "keep one"},
      {R"("max_entries": -1)", "max_entries is -1"},
      {R"("kv_format": "fp8")", "use one of plain, latent656"},
      {R"("kv_format": "latent584")", "that format needs 512 and 512"},
      {R"("kv_format": "latent584", "append": true)", "append cannot go with"},
      {R"("kv_format": "index132")", "max_entries is 0"},
      {R"("kv_format": "index132", "max_entries": 8, "sinks": true)", "takes no sinks"},
      {R"("q_len": null)", "q_len is missing"},
  };
  for (const auto& [fields, message] : cases) {
    const std::string text =
        R"([{"name": "x", "heads_q": 8, "dim_qk": 64, "q_len": 1, "kv_len": 32, )" + fields + "}]";
    EXPECT_THAT(ParseWorkloads(text).status().ToString(),
                testing::AllOf(HasSubstr("case 1 (\"x\")"), HasSubstr(message)));
  }
}

TEST(WorkloadTest, ABadFileIsRefused) {
  EXPECT_THAT(ParseWorkloads("[\n{\"name\"").status().ToString(), HasSubstr("line 2"));
  EXPECT_THAT(ParseWorkloads("{}").status().ToString(), HasSubstr("must be a list"));
  EXPECT_THAT(
      ParseWorkloads(std::string(100000, '[') + std::string(100000, ']')).status().ToString(),
      HasSubstr("must be an object"));
}

TEST(SelectionTest, ChoosesBySuiteAndFilter) {
  EXPECT_EQ(SelectWorkloads({.suites = {"gqa-latency", "mla-wide"}})->size(), 7);
  EXPECT_EQ(SelectWorkloads({.suites = {"gqa-latency"}, .filter = "k(256|4096)"})->size(), 2);
  EXPECT_THAT(SelectWorkloads({.suites = {"gqa"}}).status().ToString(), HasSubstr("gqa-latency"));
  EXPECT_THAT(SelectWorkloads({.filter = "("}).status().ToString(), HasSubstr("not a regular"));
  EXPECT_THAT(SelectWorkloads({.filter = "zzz"}).status().ToString(), HasSubstr("matches no case"));
}

TEST(SelectionTest, OnlyTheStepSuitesAreTimedAsStepsUnlessAsked) {
  const auto steps_in = [](const CaseSelection& selection) {
    return std::ranges::count_if(SelectWorkloads(selection).value(), &Workload::as_step);
  };
  EXPECT_EQ(steps_in({.suites = {kStepSuites}}), 57);
  EXPECT_EQ(steps_in({}), 57);
  EXPECT_EQ(steps_in({.suites = {"gqa-latency"}, .as_steps = true}), 4);
}

TEST(SelectionTest, DtypeLeavesAnFp8CacheAlone) {
  const auto cases = SelectWorkloads({.filter = "^(gqa|fp8)-b64-k4096", .dtype = DType::kFloat16});
  EXPECT_EQ(cases->at(0).config.kv_type, DType::kFloat16);
  EXPECT_EQ(cases->at(1).config.query_type, DType::kFloat16);
  EXPECT_EQ(cases->at(1).config.kv_type, DType::kFloat8E4M3);
}

TEST(CaseLayoutTest, PagesAreShuffledAndOnlyThePrefixIsShared) {
  const Workload workload = BuiltIn("prefix-b64-p8192");
  CaseLayout layout(workload, /*kv_limit=*/131072);
  layout.ShufflePages(workload);
  EXPECT_EQ(layout.limits.max_kv_len, 131072);
  EXPECT_EQ(layout.table_width, 8192);
  EXPECT_EQ(layout.Slot(0, 8191), layout.Slot(63, 8191));
  EXPECT_NE(layout.Slot(0, 8192), layout.Slot(63, 8192));
  EXPECT_FALSE(std::is_sorted(layout.table.begin(), layout.table.begin() + 512));
  const std::set<int32_t> entries(layout.table.begin(), layout.table.end());
  EXPECT_EQ(entries.size(), 512 + 64 * 16 + 1);  // The one more is -1.
}

TEST(CaseLayoutTest, EachLevelOfPrefixIsSharedByItsGroupAndCountedOnce) {
  const Workload workload = BuiltIn("prefix-system-and-documents");
  CaseLayout layout(workload, /*kv_limit=*/0);
  layout.ShufflePages(workload);
  EXPECT_EQ(layout.Slot(0, 1023), layout.Slot(1, 1023));
  EXPECT_NE(layout.Slot(0, 1024), layout.Slot(1, 1024));
  EXPECT_EQ(layout.Slot(1, 8191), layout.Slot(9, 8191));
  EXPECT_NE(layout.Slot(1, 8192), layout.Slot(9, 8192));
  EXPECT_EQ(CacheBytesRead(workload), (1024 + 8 * 7168 + 64 * 256) * 4096.0);
  EXPECT_EQ(CacheBytesRead(BuiltIn("prefix-one-odd-request")),
            (1024 + 2 * 7168 + 64 * 256) * 4096.0);
}

TEST(CaseLayoutTest, KeysBehindAWindowHaveNoPages) {
  EXPECT_EQ(CaseLayout(BuiltIn("window128-b64"), /*kv_limit=*/0).num_pages, 64 * 9);
}

}  // namespace
}  // namespace quire
