#include "bench/load/trace.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bench/load/cache_replay.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire::load {
namespace {

constexpr const char* kHeader = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

absl::StatusOr<std::vector<Request>> Read(std::string_view bytes,
                                          const TraceOptions& options = {}) {
  return ReadTrace(TextStream::Over(bytes), options);
}

// The input lengths that a Trace gives while it may hold back only a few rows.
absl::StatusOr<std::vector<int32_t>> Stream(std::string_view bytes, int64_t limit = 0) {
  Trace trace(TextStream::Over(bytes), {.limit = limit}, {.in_order = 300, .out_of_order = 600});
  std::vector<int32_t> lengths;
  while (true) {
    QUIRE_ASSIGN_OR_RETURN(const std::optional<Request> request, trace.Next());
    if (!request) return lengths;
    lengths.push_back(request->input_tokens);
  }
}

// Rows whose input lengths are their times.
std::string AtTimes(const std::vector<int32_t>& times, const char* hash_ids = "") {
  std::string text = "time_s,input_length,output_length,hash_ids\n";
  for (const int32_t time : times) absl::StrAppend(&text, time, ",", time, ",1,", hash_ids, "\n");
  return text;
}

std::string Dated(const char* first, const char* second) {
  return absl::StrCat(kHeader, "\"", first, "\",374,44\n\"", second, "\",1396,9\n");
}

Summary Replay(const std::vector<Request>& requests, int32_t page_size, int32_t pages,
               const char* name = "tiny") {
  const ModelShape model = *LoadModel(name, {.page_size = page_size});
  CacheOptions cache = {.share_prefixes = true};
  for (const ModelGroup& group : model.groups) {
    cache.groups.push_back({group.config, group.layers, pages});
  }
  CacheReplay replay = *CacheReplay::Create(model, cache);
  for (const Request& request : requests) EXPECT_TRUE(replay.Add(request).ok());
  return replay.Summarise();
}

constexpr std::string_view kThreeRequests =
    R"({"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 500, "input_length": 1100, "output_length": 5, "hash_ids": [0, 2, 3]}
{"timestamp": 1500, "input_length": 513, "output_length": 5, "hash_ids": [4, 5]}
)";

TEST(TraceTest, TimesLengthsAndSharingAreExact) {
  const std::vector<Request> requests = *Read(kThreeRequests);
  ASSERT_EQ(requests.size(), 3U);
  EXPECT_EQ(requests[1].arrival, 0.5);
  EXPECT_EQ(requests[2].arrival, 1.5);
  const Summary summary = Replay(requests, /*page_size=*/1, /*pages=*/4096);
  EXPECT_EQ(summary.input_tokens, 2213);
  EXPECT_EQ(summary.cached_tokens, 512);

  std::string damaged(kThreeRequests);
  const size_t cut = damaged.find("1100");
  damaged.erase(cut, damaged.find('\n', cut) - cut);
  EXPECT_TRUE(absl::StrContains(Read(damaged).status().message(), "line 2: the JSON is cut off"));
}

TEST(TraceTest, ASmallCacheLosesPrefixesAndARepeatedPromptComputesItsLastToken) {
  std::vector<Request> requests = *Read(kThreeRequests);
  std::swap(requests[1], requests[2]);
  EXPECT_EQ(Replay(requests, 512, 4).cached_tokens, 512);
  requests[1].input_tokens = 1500;
  EXPECT_EQ(Replay(requests, 512, 3).cached_tokens, 0);

  const Request whole = {.input_tokens = 1024, .shared_tokens = 1024, .blocks = {0, 2}};
  EXPECT_EQ(Replay({whole, whole}, 512, 8).cached_tokens, 512);
}

TEST(TraceTest, ACacheWithoutALimitCountsWhatALargeOneHolds) {
  std::vector<Request> requests = *Read(kThreeRequests);
  requests.push_back(requests[1]);
  requests.back().own_token = OwnToken(3);
  requests.push_back({.input_tokens = 100, .output_tokens = 70, .own_token = OwnToken(4)});
  for (const char* model : {"tiny", "tiny-hybrid"}) {
    const Summary counted = Replay(requests, 16, kUnlimitedPages, model);
    const Summary held = Replay(requests, 16, 4096, model);
    EXPECT_EQ(counted.cached_tokens, held.cached_tokens) << model;
    EXPECT_EQ(counted.peak_pages, held.peak_pages) << model;
  }
  EXPECT_EQ(Replay({requests.back()}, 16, kUnlimitedPages).held_bytes, 10 * 16 * 1024);
}

TEST(TraceTest, BailianHasSecondsAndBlocksOfSixteen) {
  const std::vector<Request> requests = *Read(
      R"({"chat_id": 1, "parent_chat_id": -1, "timestamp": 1.5, "input_length": 40, "output_length": 2, "hash_ids": [7, 8, 9]}
{"chat_id": 2, "parent_chat_id": 1, "timestamp": 61.5, "input_length": 50, "output_length": 2, "hash_ids": [7, 8, 10, 11]})");
  EXPECT_EQ(requests.at(1).arrival, 60);
  EXPECT_EQ(Replay(requests, 1, 256).cached_tokens, 32);
}

TEST(TraceTest, OptionsNameTheColumnsTheUnitAndTheBlocks) {
  const TraceOptions options = {
      .columns = {"At", "in", "out", "blocks"}, .time_unit = 1e-6, .block_tokens = 4};
  for (const char* file :
       {"at,in,out,input_length,blocks\n0,8,1,0,\"[1, 2]\"\n250000,9,1,0,1 x y\n",
        R"({"at": 0, "in": 8, "out": 1, "input_length": 0, "blocks": [1, 2]}
{"at": 250000, "in": 9, "out": 1, "blocks": ["1", "x", "y"]})"}) {
    const std::vector<Request> requests = Read(file, options).value();
    EXPECT_DOUBLE_EQ(requests.at(1).arrival, 0.25);
    EXPECT_EQ(requests.at(1).input_tokens, 9);
    EXPECT_EQ(Replay(requests, 1, 64).cached_tokens, 4);
  }
  const absl::Status unitless =
      Read(R"({"at": 5, "input_length": 8, "output_length": 1})", {.columns = {"at"}}).status();
  EXPECT_TRUE(absl::StrContains(unitless.message(), "give --time-unit")) << unitless;
}

TEST(TraceTest, ALimitEndsTheReadingOfAFileThatIsInOrder) {
  EXPECT_EQ(*Stream(AtTimes({1, 2, 3}) + "damaged", 2), (std::vector{1, 2}));
}

TEST(TraceTest, ALimitKeepsTheEarliestOfAFileThatIsNot) {
  EXPECT_EQ(*Stream(AtTimes({9, 8, 7, 6, 5, 4, 3, 1, 2}), 2), (std::vector{1, 2}));
}

TEST(TraceTest, ARowTooLateToSortIsRefusedOnlyIfItsPlaceMatters) {
  EXPECT_EQ(*Stream(AtTimes({2, 1, 4, 3, 6, 5, 8, 7}, "0")), (std::vector{1, 2, 3, 4, 5, 6, 7, 8}));
  const std::vector<int32_t> late = {2, 3, 4, 5, 6, 7, 1};
  EXPECT_EQ(Stream(AtTimes(late))->size(), late.size());
  const absl::Status status = Stream(AtTimes(late, "0")).status();
  EXPECT_TRUE(absl::StrContains(status.message(), "line 8: its time is")) << status;
}

TEST(TraceTest, WhatIsTooLargeToHoldIsRefused) {
  const std::string rows = AtTimes({1, 2, 3, 4, 5});
  EXPECT_TRUE(absl::IsResourceExhausted(ReadTrace(TextStream::Over(rows), {}, 300).status()));
  const absl::Status status = Read(rows + std::string(17 << 20, '1')).status();
  EXPECT_TRUE(absl::StrContains(status.message(), "line 7 has over")) << status;
}

TEST(TraceTest, ALaterRowSettlesWhetherTheDayComesFirst) {
  const std::string start = Dated("01/02/2024 00:00", "02/02/2024 00:00");
  EXPECT_EQ(Read(start + "13/02/2024 00:00,1,1")->at(1).arrival, 86400);
  EXPECT_EQ(Read(start + "02/13/2024 00:00,1,1")->at(1).arrival, 31 * 86400);
}

TEST(TraceTest, FilesAsPeopleSaveThemReadAlike) {
  const std::vector<std::string> files = {
      Dated("2023-11-16 18:15:46.5000000", "2023-11-16 18:15:50.7500000"),
      Dated("2023-11-16T18:15:46.5Z", "2023-11-16T19:15:50.75+01:00"),
      Dated("2024-05-12 00:00:00+00:00", "2024-05-12 00:00:04.250000+00:00"),
      Dated("2023.11.16 6:15:46.5PM UTC", "Nov 16 2023, 19:15:50.75 +0100"),
      ("Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
       "5,ChatGPT,374,44,418,API log\n9.25,GPT-4,1396,9,1405,API log\n"),
      ("Donn\xE9"
       "es\ntime_s;input_length;output_length\n0;374;44\n4,25;1\xA0"
       "396;9\n"),
      Dated("Nov 16,2023 18:15:46.5", "16. 11. 2023, 18:15:50.75"),
      Dated("2023/11/16 18:15:46.5", "2023/11/16 18:15:50.75"),
      Dated("30/11/2023 23:59:59,5", "01/12/2023 00:00:03,75"),
      Dated("11/30/2023 11:59:59.5 PM", "12/1/2023 12:00:03.75 AM"),
      Dated("01/02/2024 18:15:46.5", "01/02/2024 18:15:50.75"),
      Dated("11/30/23 23:59:59.5", "12/1/23 0:00:03.75"),
      Dated("Thu, 16 Nov 2023 18:15:46.5 GMT", "16-Nov-23 18:15:50.75"),
      Dated("30.11.2023 23:59:59.5", "01.12.2023 00:00:03.75"),
      Dated("16 Nov 2023 18:15:46.5", "November 16, 2023 18:15:50.75"),
      "\xEF\xBB\xBFtime (ms),input_length,output_length\r\n500,374,44\r\n4750,1396,9",
      ("sep=;\nMy trace;;\n\ngenerated tokens ; Note;CONTEXT TOKENS;Time (s);\n44;\"a;\"\"b\n\";"
       "374,0;0,5;\n;;;\n 9 ;5\" disk;1 396;4,75;\n;;;\n"),
      "```\ntime_s\tprompt_tokens\toutput_tokens\n4.25\t1.396e3\t9\n  \n0\t374.0\t44\n```\n",
      ("time_s,input_tokens,output_tokens\n0,374,44\ntime_s,input_tokens,output_tokens\n"
       "4.25,\"1,396\",9\n"),
      ("// A comment\n{\"Output_Length\": \"44\", \"input_length\": 374.0, \"timestamp\": 50},\r\n"
       "\r\n{\"timestamp\": 4300, \"input_length\": 1396, \"output_length\": 9, \"x\": [{}]}")};
  for (const std::string& file : files) {
    SCOPED_TRACE(file);
    const absl::StatusOr<std::vector<Request>> requests = Read(file);
    ASSERT_TRUE(requests.ok()) << requests.status();
    ASSERT_EQ(requests->size(), 2U);
    EXPECT_EQ(requests->front(),
              (Request{.input_tokens = 374, .output_tokens = 44, .own_token = OwnToken(0)}));
    EXPECT_NEAR(requests->back().arrival, 4.25, 1e-9);
    EXPECT_EQ(requests->back().input_tokens, 1396);
    EXPECT_EQ(requests->back().output_tokens, 9);
  }
}

TEST(TraceTest, WhatIsDamagedOrAmbiguousNamesItsLineAndCause) {
  const std::string row = absl::StrCat(kHeader, "\n2023-11-16 18:15:46,");
  const std::string record = R"({"timestamp": 0, "output_length": 1, )";
  const std::vector<std::pair<std::string, const char*>> cases = {
      {" \n", "the trace is empty"},
      {kHeader, "no requests"},
      {"2023-11-16 18:15:46,374,44\n", "line 1: if this is the header, timestamp is missing"},
      {"when;in;out\n1;2;3\n", R"(it has "when", "in", "out". Say which is which)"},
      {std::string("\x1f\x8b\x08\0\0 {", 7), "unpack it"},
      {"time,input_length,input_tokens\n", R"("input_length" and "input_tokens" mean the same)"},
      {"Title\nTIMESTAMP,ContextTokens\n", "line 2: output_length is missing"},
      {row + "374", "line 3: GeneratedTokens is \"\""},
      {row + "-5,44", "line 3: ContextTokens is \"-5\""},
      {row + "NaN,44", "line 3: ContextTokens is \"NaN\""},
      {row + "3.5,44", "line 3: ContextTokens is \"3.5\""},
      {row + "1e10,44", "line 3: ContextTokens is \"1e10\""},
      {row + "\x1b[2J,44", "line 3: ContextTokens is \"\\x1b[2J\""},
      {row + "2.000,44", "line 3: ContextTokens is \"2.000\", whose mark may mean thousands"},
      {row + "1,396,44", "line 3: the row has 4 cells"},
      {row + "\"374,44\n", "line 3: a quote is never closed"},
      {row + "374,44\nTotal,374,44", "line 4: TIMESTAMP is \"Total\""},
      {Dated("45246.76", "45246.77"), "line 2: TIMESTAMP is \"45246.76\", a number without a unit"},
      {Dated("15:46.7", "15:51.0"), "line 2: TIMESTAMP is \"15:46.7\""},
      {Dated("01/02/2024 23:59", "02/02/2024 00:01"), "line 3: \"02/02/2024 00:01\" may have the"},
      {Dated("13/01/2024 10:00", "01/13/2024 10:00"), "line 3: TIMESTAMP"},
      {record + "\"input\": 5}", "line 1: input_length is missing"},
      {record + "\"input_length\": null}", "line 1: input_length is \"null\""},
      {record + "\"input_length\": 1e999}", "line 1: a number is too large"},
      {record + R"("input_length": 64, "hash_ids": [1, 2, 3, 4]})", "line 1: hash_ids has 4 ids"},
      {record + R"("input_length": 64, "hash_ids": [[1]]})", "line 1: hash_ids[0]"},
      {"\"input_length\": 5}\n" + record + "\"input_length\": 5}", "line 1: the JSON is malformed"},
      {"[\n" + record + "\"input_length\": 5}\n]", "line 1: \"[\" is not a JSON object"}};
  for (const auto& [file, message] : cases) {
    const absl::Status status = Read(file).status();
    EXPECT_TRUE(absl::StrContains(status.message(), message)) << file << "\n" << status;
  }
}

}  // namespace
}  // namespace quire::load
