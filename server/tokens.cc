#include "server/tokens.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "util/errors.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

// This also stops a heading, or swapped columns, from making a plain word a token.
constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;
constexpr size_t kMaxFileBytes = 1 << 20;

// RFC 6750, section 2.1.
bool IsTokenCharacter(char c) {
  return absl::ascii_isalnum(c) || std::string_view("-._~+/=").find(c) != std::string_view::npos;
}

bool EqualInConstantTime(std::string_view secret, std::string_view guess) {
  volatile size_t difference = secret.size() ^ guess.size();
  for (size_t i = 0; i < guess.size(); ++i) {
    difference = difference | static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace

absl::StatusOr<std::vector<Credential>> ParseTokens(const std::string& text) {
  std::vector<Credential> credentials;
  std::map<std::string, int> lines_by_token;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string> words = absl::StrSplit(
        line.substr(0, line.find('#')), absl::ByAnyChar(" \t,;\""), absl::SkipEmpty());
    if (words.empty()) continue;
    if (words.size() > 2) {
      return InvalidArgument("line %d has %d words; write TENANT TOKEN, or TOKEN alone", number,
                             words.size());
    }
    const std::string& token = words.back();
    if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
        !std::all_of(token.begin(), token.end(), IsTokenCharacter)) {
      return InvalidArgument(
          "line %d must end with a token of %d to %d letters, digits and -._~+/=; make one with "
          "`openssl rand -hex 32`",
          number, kMinTokenBytes, kMaxTokenBytes);
    }
    if (const auto [first, added] = lines_by_token.emplace(token, number); !added) {
      return InvalidArgument("line %d repeats the token of line %d; remove one", number,
                             first->second);
    }
    // No name in the file has a space, so none can be the same as this one.
    credentials.push_back({words.size() == 2 ? words[0] : absl::StrCat("line ", number), token});
  }
  if (credentials.empty()) return InvalidArgument("there is no token; write one on each line");
  return credentials;
}

absl::StatusOr<std::vector<Credential>> ReadTokenFile(const std::string& path) {
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxFileBytes));
  absl::StatusOr<std::vector<Credential>> credentials = ParseTokens(text);
  if (credentials.ok()) return credentials;
  return InvalidArgument("%s: %s", Printable(path), credentials.status().message());
}

std::optional<std::string> FindTenant(const std::vector<Credential>& credentials,
                                      std::string_view authorization) {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, kScheme)) {
    return std::nullopt;
  }
  const std::string_view guess = authorization.substr(kScheme.size());
  for (const Credential& credential : credentials) {
    if (EqualInConstantTime(credential.token, guess)) return credential.tenant;
  }
  return std::nullopt;
}

}  // namespace quire
