#include "kv_cache/page_memory.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "backend/kv_format.h"
#include "kv_cache/cache_options.h"
#include "quire/paged_kv_cache.h"
#include "util/status_macros.h"

namespace quire {
namespace {

absl::StatusOr<Buffer> AllocateOnDevice(Device& device, const LayerGroup& group, int32_t index) {
  const auto pages = static_cast<size_t>(group.num_pages);
  absl::StatusOr<Buffer> memory = absl::ResourceExhaustedError("too large to address");
  if (PageBytes(group) <= std::numeric_limits<size_t>::max() / pages &&
      pages * group.config.page_size <= std::numeric_limits<int32_t>::max()) {
    memory = device.Allocate(pages * PageBytes(group));
  }
  if (memory.ok()) return memory;
  return absl::Status(memory.status().code(),
                      absl::StrFormat("groups[%d].num_pages is %d, at %d bytes each; lower it (%s)",
                                      index, pages, PageBytes(group), memory.status().message()));
}

absl::StatusOr<Buffer> AllocateOnHost(Device& device, const CacheOptions& options,
                                      const LayerGroup& group) {
  if (options.host_bytes == 0) return Buffer();
  // Pinning more than there is would have the kernel kill a process, where this only fails.
  const size_t present = OpenHostDevice()->info().memory_bytes;
  absl::StatusOr<Buffer> memory =
      absl::ResourceExhaustedError(absl::StrFormat("this host has %d bytes", present));
  if (options.host_bytes <= present) {
    memory = device.AllocatePinned(HostPages(options) * PageBytes(group));
  }
  if (memory.ok()) return memory;
  return absl::Status(memory.status().code(),
                      absl::StrFormat("host_bytes is %d, which cannot be pinned; lower it (%s)",
                                      options.host_bytes, memory.status().message()));
}

}  // namespace

absl::StatusOr<PageMemory> PageMemory::Create(Device& device, const CacheOptions& options) {
  PageMemory memory;
  for (int32_t group = 0; group < std::ssize(options.groups); ++group) {
    QUIRE_RETURN_IF_ERROR(memory.AddGroup(device, options, group));
  }
  return memory;
}

absl::Status PageMemory::AddGroup(Device& device, const CacheOptions& options, int32_t group) {
  const LayerGroup& spec = options.groups[group];
  Group& added = groups_.emplace_back();
  added.layers = spec.layers;
  std::ranges::sort(added.layers);
  added.slots = int64_t{spec.num_pages} * spec.config.page_size;
  QUIRE_ASSIGN_OR_RETURN(added.device, AllocateOnDevice(device, spec, group));
  QUIRE_ASSIGN_OR_RETURN(added.host, AllocateOnHost(device, options, spec));

  layers_.resize(std::max<size_t>(layers_.size(), added.layers.back() + 1));
  const size_t piece_bytes = spec.config.page_size * RowBytes(spec.config);
  for (size_t index = 0; index < added.layers.size(); ++index) {
    layers_[added.layers[index]] = {
        .config = &spec.config,
        .group = group,
        .piece_bytes = piece_bytes,
        .device = added.device.get() + index * spec.num_pages * piece_bytes,
        .host = added.host ? added.host.get() + index * piece_bytes : nullptr};
  }
  return absl::OkStatus();
}

KvCache PageMemory::View(int32_t layer, int32_t page_size) const {
  const KvFormat format = FormatOf(config(layer));
  const int64_t heads = config(layer).kv_heads;
  const int64_t token_stride = heads * format.head_bytes() / format.stride_bytes;
  const auto tensor = [&](int64_t offset, const KvRow& row) {
    return CacheTensor{.data = layers_[layer].device + offset,
                       .page_stride = page_size * token_stride,
                       .token_stride = token_stride,
                       .head_stride = row.bytes() / format.stride_bytes};
  };
  KvCache cache = {.keys = tensor(0, format.key),
                   .num_pages = groups_[GroupOf(layer)].slots / page_size};
  if (format.value.bytes() > 0) cache.values = tensor(heads * format.key.bytes(), format.value);
  return cache;
}

}  // namespace quire
