#include "kv_cache/cache_options.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "backend/kv_format.h"
#include "quire/paged_kv_cache.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();
constexpr int32_t kMaxLayers = 16384;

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
  if (config.kv_format != CacheFormat::kPlain) {
    return InvalidArgument("%s is %s, but the cache keeps only plain rows; use a plan directly",
                           field("config.kv_format"), CacheFormatName(config.kv_format));
  }
  if (config.selection != SelectionShape{}) {
    return InvalidArgument("%s is set, but the cache attends only densely; use a plan directly",
                           field("config.selection"));
  }
  if (group.chunk < 0) {
    return InvalidArgument("%s is %d, but must be positive, or 0 for none", field("chunk"),
                           group.chunk);
  }
  return absl::OkStatus();
}

absl::Status ValidateLayerNumbers(const std::vector<LayerGroup>& groups) {
  std::vector<bool> seen(kMaxLayers);
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const int32_t layer : groups[index].layers) {
      if (layer < 0 || layer >= kMaxLayers || seen[layer]) {
        return InvalidArgument(
            "groups[%d].layers has %d, but layers must be from 0 to %d, and each in one group",
            index, layer, kMaxLayers - 1);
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

size_t PageBytesOfAllLayers(const CacheOptions& options) {
  size_t bytes = 0;
  for (const LayerGroup& group : options.groups) bytes += PageBytes(group);
  return bytes;
}

absl::Status ValidateHostTier(const CacheOptions& options) {
  if (options.host_bytes == 0) return absl::OkStatus();
  if (!options.share_prefixes) {
    return InvalidArgument(
        "host_bytes is %d, but share_prefixes is off, so nothing there would be found; set it",
        options.host_bytes);
  }
  if (HostPages(options) < 2) {
    return InvalidArgument(
        "host_bytes is %d, but the tier needs two pages of every layer, %d bytes; raise it",
        options.host_bytes, 2 * PageBytesOfAllLayers(options));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateCacheOptions(const CacheOptions& options) {
  QUIRE_RETURN_IF_ERROR(ValidateShapesAndLimits(options));
  for (size_t index = 0; index < options.groups.size(); ++index) {
    QUIRE_RETURN_IF_ERROR(RequirePositive(absl::StrFormat("groups[%d].num_pages", index),
                                          options.groups[index].num_pages));
  }
  return ValidateHostTier(options);
}

int32_t TableWidth(const CacheOptions& options) {
  return PagesFor(options.max_sequence_length, options.groups[0].config.page_size);
}

size_t RowBytes(const AttentionConfig& config) {
  return static_cast<size_t>(config.kv_heads) * FormatOf(config).head_bytes();
}

size_t PageBytes(const LayerGroup& group) {
  return group.layers.size() * group.config.page_size * RowBytes(group.config);
}

int32_t HostPages(const CacheOptions& options) {
  const size_t each = std::max<size_t>(PageBytesOfAllLayers(options), 1);
  return static_cast<int32_t>(std::min<size_t>(options.host_bytes / each, kMaxInt32));
}

absl::Status FitPages(size_t bytes, CacheOptions& options) {
  QUIRE_RETURN_IF_ERROR(ValidateShapesAndLimits(options));
  // Pages behind a window are of use only as a prefix.
  const bool caps_windows =
      !options.share_prefixes && !std::ranges::all_of(options.groups, IsWindowed);
  const auto share = [&](const LayerGroup& group, int64_t pages) {
    const bool capped = caps_windows && IsWindowed(group);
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
    return InvalidArgument(
        "the cache size is %d bytes, but one page of every layer takes %d; raise it", bytes,
        PageBytesOfAllLayers(options));
  }
  for (LayerGroup& group : options.groups) {
    group.num_pages = static_cast<int32_t>(share(group, pages));
  }
  return absl::OkStatus();
}

}  // namespace quire
