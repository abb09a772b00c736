// The parts from which each family's reader is made. They report to ConfigFields::status(), and
// after a complaint they return a harmless value.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/config_fields.h"

namespace quire {

enum class LayerKind : uint8_t { kFull, kWindow, kChunk, kNoAttention };

struct LayerShape {
  LayerKind kind = LayerKind::kFull;
  int32_t window = 0;  // With kWindow: the keys that a query sees, its own included.
  int32_t chunk = 0;   // With kChunk: a query sees no key before its own chunk of so many.
  int32_t query_heads = 1;
  int32_t kv_heads = 1;
  int32_t key_dim = 1;
  int32_t value_dim = 1;
  bool latent = false;
  double scale = 1;
  double soft_cap = 0;
  bool has_sinks = false;
  bool sees_spans = false;  // An image's tokens see each other, if the model takes images.
  std::optional<int32_t> keys_from = {};
};

using Layers = std::vector<LayerShape>;

inline constexpr int32_t kMaxHeads = 4096;
inline constexpr int32_t kMaxDim = 1 << 20;
inline constexpr int32_t kMaxWindow = 1 << 30;

// A required number from 1 to `max`.
int32_t Count(ConfigFields& fields, const std::string& name, int32_t max);
int32_t LayerCount(ConfigFields& fields);

// "per_layer_config.LAYER.NAME" if there is such a field, and otherwise `name`.
std::string NameInLayer(const ConfigFields& fields, std::optional<int32_t> layer, const char* name);

// Multi-head and grouped-query attention, and absorbed MLA. Both have the usual scale, and take
// sliding_window and attention_chunk_size for the layers that turn out to be of those kinds. With
// `layer`, its own fields come first.
LayerShape GroupedHeads(ConfigFields& fields, std::optional<int32_t> layer = {});
LayerShape LatentHeads(ConfigFields& fields, std::optional<int32_t> layer = {});

// What the field `name` calls a layer, as in "sliding_attention".
LayerKind KindOf(ConfigFields& fields, const std::string& name);

using Pattern = std::function<LayerKind(int32_t layer)>;

// Every `period`th layer is kFull, and the others are of the kind `between`.
Pattern FullEvery(int32_t period, LayerKind between);
// The layers in the list `name`, which counts from `first`, are kFull. No other has attention.
Pattern FullWhereListed(ConfigFields& fields, const char* name, int32_t first);

// The model's layers, all of `shape` but for their kinds.
Layers Stack(ConfigFields& fields, const LayerShape& shape, const Pattern& pattern);
// The same, unless layer_types lists the kinds.
Layers StackByType(ConfigFields& fields, const LayerShape& shape, const Pattern& pattern);

}  // namespace quire
