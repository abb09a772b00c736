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
                                                  "Zm9v-YmFy_3kQ9xLp2Vw\n")
                                                  .value();
  EXPECT_EQ(FindTenant(credentials, "Bearer 0123456789abcdef"), "search");
  EXPECT_EQ(FindTenant(credentials, "bearer 0123456789abcdeg"), "search");
  EXPECT_EQ(FindTenant(credentials, "Bearer AAAAAAAAAAAAAAAAAA=="), "ads");
  EXPECT_EQ(FindTenant(credentials, "Bearer Zm9v-YmFy_3kQ9xLp2Vw"), "line 6");
  for (const char* wrong : {"", "Bearer ", "Bearer 0123456789abcde", "0123456789abcdef",
                            "Bearer 0123456789abcdef0123456789abcdef", "Bearer search"}) {
    EXPECT_EQ(FindTenant(credentials, wrong), std::nullopt) << wrong;
  }
}

TEST(TokensTest, TakesWhatGeneratorsMakeUnderTheNamesThatPeopleChoose) {
  for (const char* token : {"3f2a9c1e-7b4d-4e8a-9c2f-1a2b3c4d5e6f",
                            "q1Zx/8Lk+Wm3TtYh0aBc5g==", "sk-proj-Ab3dE9fGh2JkL5mN",
                            "83620491758302946175", "qhzvkwmdtrplxnbcysgfjaeouiqhzvkw"}) {
    for (const char* name :
         {"recommendations-prod", "ml@example.com", "Suchmaschine_für_Bücher", "Bearer"}) {
      const auto credentials = ParseTokens(std::string(name) + " " + token);
      ASSERT_OK(credentials) << name << " " << token;
      EXPECT_EQ(FindTenant(*credentials, std::string("Bearer ") + token), name);
    }
  }
}

TEST(TokensTest, ErrorsNameTheLineAndNeverQuoteIt) {
  const std::pair<const char*, const char*> files[] = {
      {"# Nothing.\n", "no token"},
      {"tenant,token\na,secret-secret-secret", "line 1 must end"},
      {"\nsecret-secret-secret search", "line 2 must end"},
      {"a b secret-secret-secret", "line 1 has 3 words"},
      {"a:secret-secret-secret", "line 1 must end"},
      {"a secret1secret1secret\nb secret1secret1secret", "line 2 repeats the token of line 1"},
      {"Bearer secret1secret1secret\nBearer secret2secret2secret", "same label as line 1"},
      {"api_key: secret1secret1secret\napi_key: secret2secret2secret", "same label as line 1"},
      {"null,secret1secret1secret\nnull,secret2secret2secret", "same label as line 1"},
      {"- secret1secret1secret", "line 1 starts with a sign"},
      {"// secret1secret1secret", "line 1 starts with a sign"},
      {"; secret1secret1secret", "line 1 starts with a sign"},
      {"$TENANT secret1secret1secret", "line 1 starts with a sign"},
      {"QUIRE_TOKEN=secret1secret1secret", "line 1 must end"},
      {"a secret1secret1secret#secret", "line 1 must end"},
      {"secret1secret1secret,secret2secret2secret", "line 1 starts with what may be a token"},
      {"tenant,authentication_secret", "line 1 ends with plain words"},
      {"secret-k8s-us-east-1 ", "line 1 ends with plain words"},
      {"secretRecommendationsEU2", "line 1 ends with plain words"},
  };
  for (const auto& [text, names] : files) {
    const absl::Status status = ParseTokens(text).status();
    EXPECT_TRUE(Fails(status, Code::kInvalidArgument, names));
    EXPECT_THAT(status.ToString(), testing::Not(testing::HasSubstr("secret")));
  }
}

}  // namespace
}  // namespace quire
