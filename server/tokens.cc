#include "server/tokens.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <map>
#include <regex>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;
constexpr size_t kMaxFileBytes = 1 << 20;
constexpr char kHowToMakeOne[] = "make one with `openssl rand -hex 32`";

// The runs of ASCII letters and digits.
std::vector<std::string> PartsOf(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return !absl::ascii_isalnum(c); }, ' ');
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

// As in k8s, search, SearchEU2 and TOKEN.
bool IsWord(const std::string& part) {
  constexpr size_t kLongestAbbreviation = 4;
  constexpr size_t kShortestHexNumber = 12;  // The last part of a UUID.
  constexpr size_t kLongestWord = 31;
  static const std::regex word("([a-z]{2,})?([A-Z][a-z]{2,})*[A-Z]*[0-9]*");
  if (part.size() <= kLongestAbbreviation) return true;
  const bool hex = part.size() >= kShortestHexNumber &&
                   std::all_of(part.begin(), part.end(), absl::ascii_isxdigit);
  return !hex && part.size() <= kLongestWord && std::regex_match(part, word);
}

// What tells a secret from a name or a heading, whichever column it is in.
bool LooksRandom(const std::string& text) {
  const std::vector<std::string> parts = PartsOf(text);
  return text.size() >= kMinTokenBytes && !std::all_of(parts.begin(), parts.end(), IsWord);
}

// Whether `name` says what follows it, as Bearer and API_KEY do, or that a value was missing.
bool IsLabel(const std::string& name) {
  static const std::set<std::string> labels = {
      "apikey", "auth", "authorization", "bearer", "export", "key",   "name",     "nil",
      "none",   "null", "password",      "secret", "tenant", "token", "undefined"};
  const std::vector<std::string> parts = PartsOf(absl::AsciiStrToLower(name));
  return !parts.empty() && labels.contains(parts.back());
}

// RFC 6750, section 2.1.
bool IsWellFormed(const std::string& token) {
  const absl::string_view body(token.data(), token.find_last_not_of('=') + 1);
  return token.size() >= kMinTokenBytes && token.size() <= kMaxTokenBytes &&
         std::all_of(body.begin(), body.end(), [](char c) {
           return absl::ascii_isalnum(c) || absl::StrContains("-._~+/", c);
         });
}

std::vector<std::string> WordsOf(absl::string_view line) {
  std::vector<std::string> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t,;\""), absl::SkipEmpty());
  words.erase(std::find_if(words.begin(), words.end(),
                           [](const std::string& word) { return word[0] == '#'; }),
              words.end());
  // It separates columns, but at the start it is the comment of an INI file.
  if (absl::StartsWith(absl::StripLeadingAsciiWhitespace(line), ";"))
    words.insert(words.begin(), ";");
  return words;
}

// The messages follow "line N ". The tenant is empty for a token alone.
absl::StatusOr<Credential> ParseLine(const std::vector<std::string>& words) {
  if (absl::ascii_ispunct(words[0][0]) && words.size() > 1) {
    return InvalidArgument(
        "starts with a sign and not a name; write TENANT TOKEN, or start a comment with #");
  }
  if (words.size() > 2) {
    return InvalidArgument("has %d words; write TENANT TOKEN, or TOKEN alone", words.size());
  }
  const std::string& token = words.back();
  if (!IsWellFormed(token)) {
    return InvalidArgument(
        "must end with a token of %d to %d letters, digits and -._~+/, and perhaps a final =; %s",
        kMinTokenBytes, kMaxTokenBytes, kHowToMakeOne);
  }
  if (!LooksRandom(token)) {
    return InvalidArgument(
        "ends with plain words, such as a heading or a name whose token is missing; remove it, or "
        "%s",
        kHowToMakeOne);
  }
  if (words.size() == 1) return Credential{"", token};
  if (LooksRandom(words[0])) {
    return InvalidArgument(
        "starts with what may be a token, and names are logged; give each token a line of its own, "
        "after a name of plain words or of under %d characters",
        kMinTokenBytes);
  }
  return Credential{words[0], token};
}

}  // namespace

absl::StatusOr<std::vector<Credential>> ParseTokens(const std::string& text) {
  std::vector<Credential> credentials;
  std::map<std::string, int> lines_by_token;
  std::map<std::string, int> lines_by_label;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string> words = WordsOf(line);
    if (words.empty() || words.back() == ";") continue;
    absl::StatusOr<Credential> parsed = ParseLine(words);
    if (!parsed.ok()) return InvalidArgument("line %d %s", number, parsed.status().message());
    if (const auto [first, added] = lines_by_token.emplace(parsed->token, number); !added) {
      return InvalidArgument("line %d repeats the token of line %d; remove one", number,
                             first->second);
    }
    if (IsLabel(parsed->tenant) && !lines_by_label.emplace(parsed->tenant, number).second) {
      return InvalidArgument(
          "line %d starts with the same label as line %d, which would make them one tenant; put "
          "each "
          "tenant's name in its place",
          number, lines_by_label[parsed->tenant]);
    }
    // No name in the file has a space, so none can be the same as this one.
    if (parsed->tenant.empty()) parsed->tenant = absl::StrCat("line ", number);
    credentials.push_back(*std::move(parsed));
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
    if (credential.token.size() == guess.size() &&
        CRYPTO_memcmp(credential.token.data(), guess.data(), guess.size()) == 0) {
      return credential.tenant;
    }
  }
  return std::nullopt;
}

}  // namespace quire
