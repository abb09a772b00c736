#include "server/tokens.h"

#include "tests/server/fixture.h"

namespace quire {
namespace {

TEST(TokensTest, FindsEachTokensTenant) {
  const std::vector<Credential> credentials = ParseTokens(
                                                  "# Rotated monthly.\n"
                                                  "\n"
                                                  "search  0123456789abcdef  # The old one.\n"
                                                  "\"search\";\"0123456789abcdeg\"\n"
                                                  "ads,\tAAAAAAAAAAAAAAAAAA==\n"
                                                  "a-token-on-its-own")
                                                  .value();
  EXPECT_EQ(FindTenant(credentials, "Bearer 0123456789abcdef"), "search");
  EXPECT_EQ(FindTenant(credentials, "bearer 0123456789abcdeg"), "search");
  EXPECT_EQ(FindTenant(credentials, "Bearer AAAAAAAAAAAAAAAAAA=="), "ads");
  EXPECT_EQ(FindTenant(credentials, "Bearer a-token-on-its-own"), "line 6");
  for (const char* wrong : {"", "Bearer ", "Bearer 0123456789abcde", "0123456789abcdef",
                            "Bearer 0123456789abcdef0123456789abcdef", "Bearer search"}) {
    EXPECT_EQ(FindTenant(credentials, wrong), std::nullopt) << wrong;
  }
}

TEST(TokensTest, ErrorsNameTheLineAndNeverQuoteIt) {
  const std::pair<const char*, const char*> files[] = {
      {"# Nothing.\n", "no token"},
      {"tenant,token\na,secret-secret-secret", "line 1 must end"},
      {"\nsecret-secret-secret search", "line 2 must end"},
      {"a b secret-secret-secret", "line 1 has 3 words"},
      {"a:secret-secret-secret", "line 1 must end"},
      {"a secret-secret-secret\nb secret-secret-secret", "line 2 repeats the token of line 1"},
  };
  for (const auto& [text, names] : files) {
    const absl::Status status = ParseTokens(text).status();
    EXPECT_TRUE(Fails(status, Code::kInvalidArgument, names));
    EXPECT_THAT(status.ToString(), testing::Not(testing::HasSubstr("secret")));
  }
}

}  // namespace
}  // namespace quire
