#include "kv_cache/page_namer.h"

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "util/errors.h"

namespace quire {
namespace {

// Forgetting them costs each scope one miss.
constexpr size_t kMaxUnusualScopes = 65536;

Digest RandomKey() {
  std::random_device entropy;
  std::uniform_int_distribution<uint64_t> word;
  return {.low = word(entropy), .high = word(entropy)};
}

}  // namespace

absl::Span<const OwnedContent> Origin::ContentFrom(int32_t position) const {
  const auto first = std::ranges::upper_bound(content, position, {}, &OwnedContent::end);
  return absl::MakeSpan(content).subspan(first - content.begin());
}

absl::Status ValidateContent(absl::Span<const Content> content, int32_t max_sequence_length) {
  if (content.size() > kMaxContentItems) {
    return InvalidArgument("content has %d items, but must have at most %d; let one cover several",
                           content.size(), kMaxContentItems);
  }
  int64_t end = 0;
  for (size_t index = 0; index < content.size(); ++index) {
    const auto& [position, length, digest] = content[index];
    if (position < end) {
      return InvalidArgument(
          "content[%d].position is %d, but must be at least %d; list disjoint items in order",
          index, position, end);
    }
    end = int64_t{position} + length;
    if (length < 1 || end > max_sequence_length) {
      return InvalidArgument(
          "content[%d].length is %d at position %d, but must be at least 1 and end within "
          "max_sequence_length, %d",
          index, length, position, max_sequence_length);
    }
    if (digest.empty() || digest.size() > kMaxContentDigestBytes) {
      return InvalidArgument(
          "content[%d].digest has %d bytes, but must have from 1 to %d; give a hash of the content",
          index, digest.size(), kMaxContentDigestBytes);
    }
  }
  return absl::OkStatus();
}

PageNamer::PageNamer(std::vector<TokenId> placeholder_ids)
    : key_(RandomKey()), placeholder_ids_(std::move(placeholder_ids)) {}

Origin PageNamer::MakeOrigin(const PrefixScope& scope, absl::Span<const Content> content) const {
  const auto dropped = tenant_drops_.find(std::string(scope.tenant));
  // Each part has a tag and a length, so no text can pass for another part. No page has the
  // all-zero parent, so no scope can pass for a page.
  const std::string text = absl::StrFormat("drops%d:%dtenant%d:%ssalt%d:%sadapter%d:%s", drops_,
                                           dropped == tenant_drops_.end() ? 0 : dropped->second,
                                           scope.tenant.size(), scope.tenant, scope.salt.size(),
                                           scope.salt, scope.adapter.size(), scope.adapter);
  Origin origin = {.salt = std::string(scope.salt),
                   .adapter = Checksum(AsBytes(scope.adapter)),
                   .content = {},
                   .scope = SipHash128(key_, Digest{}, AsBytes(text))};
  for (const auto& [position, length, digest] : content) {
    origin.content.push_back({position, length, std::string(digest)});
  }
  return origin;
}

Digest PageNamer::Root(const Origin& origin, const Settings& settings) const {
  return SipHash128(key_, origin.scope, AsBytes(std::array{settings.numbers, settings.arrays}));
}

bool PageNamer::HasBarePlaceholder(absl::Span<const OwnedContent> content, int32_t position,
                                   absl::Span<const TokenId> tokens) const {
  if (placeholder_ids_.empty()) return false;
  for (const TokenId token : tokens) {
    if (!content.empty() && content.front().end() == position) content.remove_prefix(1);
    const bool covered = !content.empty() && content.front().position <= position;
    if (!covered && std::ranges::count(placeholder_ids_, token) > 0) return true;
    ++position;
  }
  return false;
}

Digest PageNamer::Extend(const Digest& parent, const Origin& origin, int32_t position,
                         absl::Span<const TokenId> tokens) const {
  const absl::Span<const OwnedContent> content = origin.ContentFrom(position);
  if (parent == kUnnamed || HasBarePlaceholder(content, position, tokens)) return kUnnamed;
  Digest name = SipHash128(key_, parent, AsBytes(tokens));
  for (const OwnedContent& item : content) {
    if (item.position >= position + std::ssize(tokens)) break;
    // Hashed under the key first, so that no choice of tokens can pass for an item.
    const Digest place = {static_cast<uint64_t>(item.position), static_cast<uint64_t>(item.length)};
    const Digest secret = SipHash128(key_, place, AsBytes(item.digest));
    name = SipHash128(key_, name, AsBytes(std::array{secret.low, secret.high}));
  }
  return name;
}

Settings PageNamer::LikelySettings(const Origin& origin) const {
  const auto found = unusual_settings_.find(origin.scope);
  return found != unusual_settings_.end() ? found->second : usual_settings_.value_or(Settings{});
}

void PageNamer::NoteSettings(const Origin& origin, const Settings& settings) {
  if (!usual_settings_) usual_settings_ = settings;
  if (settings == *usual_settings_) {
    unusual_settings_.erase(origin.scope);
    return;
  }
  if (unusual_settings_.size() == kMaxUnusualScopes) unusual_settings_.clear();
  unusual_settings_[origin.scope] = settings;
}

void PageNamer::Drop(std::optional<std::string_view> tenant) {
  if (tenant) {
    ++tenant_drops_[std::string(*tenant)];
    return;
  }
  ++drops_;
  usual_settings_.reset();
  unusual_settings_.clear();
}

}  // namespace quire
