// Where the contents of pages lie, on the device and in the host tier.

#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kv_cache/page_pool.h"
#include "quire/device.h"
#include "quire/kv_cache_types.h"

namespace quire {

// A row is one token in one layer: the keys of all its heads, and then the values. So a layer's
// share of a page is one piece of memory, which moves in one copy and reads alike at any page size.
// The device has a layer at a time, as attention reads it, and the host a page at a time.
//
// Immutable once created.
class PageMemory {
 public:
  // REQUIRES: ValidateCacheOptions accepts `options`, which outlive the result.
  static absl::StatusOr<PageMemory> Create(Device& device, const CacheOptions& options);

  int32_t num_layers() const { return static_cast<int32_t>(layers_.size()); }
  bool Holds(int32_t layer) const {
    return layer >= 0 && layer < std::ssize(layers_) && layers_[layer].config != nullptr;
  }
  // The first that it holds, or num_layers().
  int32_t FirstLayerFrom(int32_t layer) const {
    while (layer < num_layers() && !Holds(layer)) ++layer;
    return layer;
  }
  // In ascending order.
  absl::Span<const int32_t> LayersOf(int32_t group) const { return groups_[group].layers; }

  // REQUIRES, for the rest: Holds(layer).
  int32_t GroupOf(int32_t layer) const { return layers_[layer].group; }
  const AttentionConfig& config(int32_t layer) const { return *layers_[layer].config; }
  // The layer as pages of `page_size` tokens: its own size, or 1 to address slots.
  KvCache View(int32_t layer, int32_t page_size) const;

  // The layer's share of a page.
  size_t PieceBytes(int32_t layer) const { return layers_[layer].piece_bytes; }
  std::byte* DevicePiece(int32_t layer, PageId page) const {
    return layers_[layer].device + page * PieceBytes(layer);
  }
  std::byte* HostPiece(int32_t layer, PageId page) const {
    return layers_[layer].host + page * PieceBytes(layer) * LayersOf(GroupOf(layer)).size();
  }

 private:
  struct Group {
    std::vector<int32_t> layers;
    int64_t slots = 0;
    Buffer device;
    Buffer host;
  };

  struct Layer {
    const AttentionConfig* config = nullptr;
    int32_t group = 0;
    size_t piece_bytes = 0;
    std::byte* device = nullptr;  // Its piece of page 0, as is `host`.
    std::byte* host = nullptr;
  };

  PageMemory() = default;

  absl::Status AddGroup(Device& device, const CacheOptions& options, int32_t group);

  std::vector<Group> groups_;
  std::vector<Layer> layers_;
};

}  // namespace quire
