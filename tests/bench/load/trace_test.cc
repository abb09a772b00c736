#include "bench/load/trace.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bench/load/cache_replay.h"
#include "util/text_file.h"

namespace quire::load {
namespace {

constexpr const char* kHeader = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

absl::StatusOr<std::vector<Request>> Read(const std::string& bytes) {
  return ParseTrace(*DecodeText(bytes));
}

std::string Dated(const char* first, const char* second) {
  return absl::StrCat(kHeader, "\"", first, "\",374,44\n\"", second, "\",1396,9\n");
}

Summary Replay(const std::vector<Request>& requests, int32_t page_size, int32_t pages) {
  const ModelShape model = *LoadModel("tiny", {.page_size = page_size});
  return *ReplayCache(requests, model,
                      {.groups = {{model.groups[0].config, model.groups[0].layers, pages}}});
}

constexpr std::string_view kThreeRequests =
    R"({"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 500, "input_length": 1100, "output_length": 5, "hash_ids": [0, 2, 3]}
{"timestamp": 1500, "input_length": 513, "output_length": 5, "hash_ids": [4, 5]}
)";

TEST(TraceTest, TimesLengthsAndSharingAreExact) {
  const std::vector<Request> requests = *ParseTrace(kThreeRequests);
  ASSERT_EQ(requests.size(), 3U);
  EXPECT_EQ(requests[1].arrival, 0.5);
  EXPECT_EQ(requests[2].arrival, 1.5);
  const Summary summary = Replay(requests, /*page_size=*/1, /*pages=*/4096);
  EXPECT_EQ(summary.input_tokens, 2213);
  EXPECT_EQ(summary.cached_tokens, 512);

  std::string damaged(kThreeRequests);
  const size_t cut = damaged.find("1100");
  damaged.erase(cut, damaged.find('\n', cut) - cut);
  EXPECT_TRUE(
      absl::StrContains(ParseTrace(damaged).status().message(), "line 2: the JSON is cut off"));
}

TEST(TraceTest, ASmallCacheLosesPrefixesAndARepeatedPromptComputesItsLastToken) {
  std::vector<Request> requests = *ParseTrace(kThreeRequests);
  std::swap(requests[1], requests[2]);
  EXPECT_EQ(Replay(requests, 512, 4).cached_tokens, 512);
  requests[1].input_tokens = 1500;
  EXPECT_EQ(Replay(requests, 512, 3).cached_tokens, 0);

  const Request whole = {.input_tokens = 1024, .shared_tokens = 1024, .blocks = {0, 2}};
  EXPECT_EQ(Replay({whole, whole}, 512, 8).cached_tokens, 512);
}

TEST(TraceTest, FilesAsPeopleSaveThemReadAlike) {
  const std::vector<std::string> files = {
      Dated("2023-11-16 18:15:46.5000000", "2023-11-16 18:15:50.7500000"),
      Dated("2023-11-16T18:15:46.5Z", "2023-11-16T19:15:50.75+01:00"),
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
      {"2023-11-16 18:15:46,374,44\n", "no line is a CSV header"},
      {"Title\nTIMESTAMP,ContextTokens\n", "line 2: the header has 0 columns for GeneratedTokens"},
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
