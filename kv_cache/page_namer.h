// Names a page by everything that its contents depend on.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kv_cache/hashes.h"
#include "quire/kv_cache_types.h"

namespace quire {

// In place of a name, for a page that must not be shared. So is every page after it.
inline constexpr Digest kUnnamed = {};

// Checksums of what Attend was given in every layer, which changes the keys of the layers above.
struct Settings {
  uint64_t numbers = 0;  // Scales and soft caps.
  uint64_t arrays = 0;   // Sinks, slopes and FP8 scales.

  friend bool operator==(const Settings&, const Settings&) = default;
};

struct OwnedContent {
  int32_t position = 0;
  int32_t length = 0;
  std::string digest;

  int32_t end() const { return position + length; }
};

// What a sequence was admitted with. Its forks share it.
struct Origin {
  std::string salt;
  uint64_t adapter = 0;  // A checksum.
  std::vector<OwnedContent> content;
  Digest scope;  // Stands for the tenant, the salt, the adapter and the drops so far.

  // The first item of content that ends after `position`, and all that follow.
  absl::Span<const OwnedContent> ContentFrom(int32_t position) const;
};

absl::Status ValidateContent(absl::Span<const Content> content, int32_t max_sequence_length);

// Chains digests along a sequence, under a random key that never leaves the process. Not
// thread-safe.
class PageNamer {
 public:
  explicit PageNamer(std::vector<TokenId> placeholder_ids);

  // REQUIRES: ValidateContent accepts `content`.
  Origin MakeOrigin(const PrefixScope& scope, absl::Span<const Content> content) const;

  // Stands for the empty prefix.
  Digest Root(const Origin& origin, const Settings& settings) const;

  // Stands for the prefix `parent` followed by `tokens`, which begin at `position`.
  Digest Extend(const Digest& parent, const Origin& origin, int32_t position,
                absl::Span<const TokenId> tokens) const;

  // A prompt is admitted before its settings are seen, so it is looked for under the latest of its
  // scope. The guess is checked when its first step ends.
  Settings LikelySettings(const Origin& origin) const;
  void NoteSettings(const Origin& origin, const Settings& settings);

  // Gives later origins, of one tenant or of all, names that no earlier one has.
  void Drop(std::optional<std::string_view> tenant);

 private:
  bool HasBarePlaceholder(absl::Span<const OwnedContent> content, int32_t position,
                          absl::Span<const TokenId> tokens) const;

  const Digest key_;
  const std::vector<TokenId> placeholder_ids_;
  uint64_t drops_ = 0;
  absl::flat_hash_map<std::string, uint64_t> tenant_drops_;
  std::optional<Settings> usual_settings_;
  absl::flat_hash_map<Digest, Settings, Digest::Hash> unusual_settings_;  // By scope.
};

}  // namespace quire
