#include "kv_cache/cache_options.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "quire/paged_kv_cache.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();

absl::Status RequirePositive(std::string_view field, int64_t value) {
  if (value > 0) return absl::OkStatus();
  return InvalidArgument("%s is %d, but must be at least 1", field, value);
}

absl::Status ValidateShape(const LayerGroup& group, size_t index, int32_t page_size) {
  const auto field = [index](const char* name) {
    return absl::StrFormat("groups[%d].%s", index, name);
  };
  const AttentionConfig& config = group.config;
  QUIRE_RETURN_IF_ERROR(RequirePositive(field("layers.size()"), std::ssize(group.layers)));
  QUIRE_RETURN_IF_ERROR(RequirePositive(field("config.page_size"), config.page_size));
  QUIRE_RETURN_IF_ERROR(RequirePositive(field("config.kv_heads"), config.kv_heads));
  QUIRE_RETURN_IF_ERROR(RequirePositive(field("config.key_dim"), config.key_dim));
  QUIRE_RETURN_IF_ERROR(RequirePositive(field("config.value_dim"), config.value_dim));
  if (config.page_size != page_size) {
    return InvalidArgument("%s is %d, but groups[0] has %d; give every group the same",
                           field("config.page_size"), config.page_size, page_size);
  }
  if (!config.causal) {
    return InvalidArgument(
        "%s is false, but cached keys must not depend on later tokens; use a plan directly",
        field("config.causal"));
  }
  if (config.table_form != PageTableForm::kTable) {
    return InvalidArgument("%s must be kTable, since the cache keeps the table itself",
                           field("config.table_form"));
  }
  return absl::OkStatus();
}

absl::Status ValidateLayerNumbers(const std::vector<LayerGroup>& groups) {
  int64_t total = 0;
  for (const LayerGroup& group : groups) total += std::ssize(group.layers);
  std::vector<bool> seen(total);
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const int32_t layer : groups[index].layers) {
      if (layer < 0 || layer >= total || seen[layer]) {
        return InvalidArgument(
            "groups[%d].layers has %d, but the groups must name layers 0 to %d, each once", index,
            layer, total - 1);
      }
      seen[layer] = true;
    }
  }
  return absl::OkStatus();
}

// Everything but the page counts.
absl::Status ValidateShapesAndLimits(const CacheOptions& options) {
  QUIRE_RETURN_IF_ERROR(RequirePositive("groups.size()", std::ssize(options.groups)));
  QUIRE_RETURN_IF_ERROR(RequirePositive("max_sequences", options.max_sequences));
  QUIRE_RETURN_IF_ERROR(RequirePositive("max_sequence_length", options.max_sequence_length));
  QUIRE_RETURN_IF_ERROR(RequirePositive("max_step_tokens", options.max_step_tokens));
  QUIRE_RETURN_IF_ERROR(RequirePositive("max_open_steps", options.max_open_steps));
  for (size_t index = 0; index < options.groups.size(); ++index) {
    QUIRE_RETURN_IF_ERROR(
        ValidateShape(options.groups[index], index, options.groups[0].config.page_size));
  }
  if (int64_t{options.max_sequences} * TableWidth(options) >
      kMaxInt32 / std::ssize(options.groups)) {
    return InvalidArgument(
        "max_sequences %d and max_sequence_length %d need page tables of more than %d entries; "
        "lower one of them, or raise page_size",
        options.max_sequences, options.max_sequence_length, kMaxInt32);
  }
  return ValidateLayerNumbers(options.groups);
}

bool IsWindowed(const LayerGroup& group) { return group.config.window.left >= 0; }

// The most pages that a windowed group's sequences hold at once. A window and a step can each
// start and end inside a page.
int64_t MostWindowPages(const LayerGroup& group, const CacheOptions& options) {
  const int32_t page_size = group.config.page_size;
  const int64_t per_sequence = PagesFor<int64_t>(group.config.window.left, page_size) + 2;
  return per_sequence * options.max_sequences + PagesFor(options.max_step_tokens, page_size);
}

}  // namespace

absl::Status ValidateCacheOptions(const CacheOptions& options) {
  QUIRE_RETURN_IF_ERROR(ValidateShapesAndLimits(options));
  for (size_t index = 0; index < options.groups.size(); ++index) {
    QUIRE_RETURN_IF_ERROR(RequirePositive(absl::StrFormat("groups[%d].num_pages", index),
                                          options.groups[index].num_pages));
  }
  return absl::OkStatus();
}

int32_t TableWidth(const CacheOptions& options) {
  return PagesFor(options.max_sequence_length, options.groups[0].config.page_size);
}

size_t KeyPageBytes(const AttentionConfig& config) {
  return static_cast<size_t>(config.page_size) * config.kv_heads * config.key_dim *
         SizeOf(config.kv_type);
}

size_t ValuePageBytes(const AttentionConfig& config) {
  if (config.latent) return 0;
  return static_cast<size_t>(config.page_size) * config.kv_heads * config.value_dim *
         SizeOf(config.kv_type);
}

size_t PageBytes(const LayerGroup& group) {
  return group.layers.size() * (KeyPageBytes(group.config) + ValuePageBytes(group.config));
}

absl::Status FitPages(size_t bytes, CacheOptions& options) {
  QUIRE_RETURN_IF_ERROR(ValidateShapesAndLimits(options));
  const bool has_full_group = !std::ranges::all_of(options.groups, IsWindowed);
  const auto share = [&](const LayerGroup& group, int64_t pages) {
    const bool capped = has_full_group && IsWindowed(group);
    return capped ? std::min(pages, 2 * MostWindowPages(group, options)) : pages;
  };
  const auto fits = [&](int64_t pages) {
    size_t left = bytes;
    for (const LayerGroup& group : options.groups) {
      const auto count = static_cast<size_t>(share(group, pages));
      if (PageBytes(group) > left / count) return false;
      left -= count * PageBytes(group);
    }
    return true;
  };
  int64_t pages = 0;
  for (int64_t bit = (kMaxInt32 + 1) / 2; bit > 0; bit /= 2) {
    if (fits(pages + bit)) pages += bit;
  }
  if (pages == 0) {
    size_t needed = 0;
    for (const LayerGroup& group : options.groups) needed += PageBytes(group);
    return InvalidArgument(
        "the cache size is %d bytes, but one page of every layer takes %d; raise it", bytes,
        needed);
  }
  for (LayerGroup& group : options.groups) {
    group.num_pages = static_cast<int32_t>(share(group, pages));
  }
  return absl::OkStatus();
}

}  // namespace quire
