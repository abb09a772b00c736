#include "model/layers.h"

#include <cmath>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "model/model_shape.h"
#include "util/errors.h"
#include "util/printable.h"

namespace quire {
namespace {

constexpr std::pair<std::string_view, LayerKind> kLayerTypes[] = {
    {"full_attention", LayerKind::kFull},      {"attention", LayerKind::kFull},
    {"sliding_attention", LayerKind::kWindow}, {"linear_attention", LayerKind::kNoAttention},
    {"mamba", LayerKind::kNoAttention},        {"conv", LayerKind::kNoAttention},
    {"mlp", LayerKind::kNoAttention},          {"moe", LayerKind::kNoAttention},
    {"none", LayerKind::kNoAttention},         {"chunked_attention", LayerKind::kChunk}};

LayerShape QueryHeads(ConfigFields& fields, std::optional<int32_t> layer) {
  const std::string window = NameInLayer(fields, layer, "sliding_window");
  const std::string heads = NameInLayer(fields, layer, "num_attention_heads");
  return {.window = fields.Integer(window, 0, kMaxWindow).value_or(0),
          .chunk = fields.Integer("attention_chunk_size", 0, kMaxWindow).value_or(0),
          .query_heads = Count(fields, heads, kMaxHeads)};
}

int32_t HeadDim(ConfigFields& fields, const std::string& name, int32_t heads) {
  if (const std::optional<int32_t> dim = fields.Integer(name, 1, kMaxDim)) return *dim;
  const int32_t width = Count(fields, fields.Has("hidden_size") ? "hidden_size" : name, kMaxDim);
  if (width >= heads) return width / heads;
  fields.Complain(
      InvalidArgument("hidden_size is %d, too little for %d heads; add head_dim", width, heads));
  return 1;
}

}  // namespace

int32_t Count(ConfigFields& fields, const std::string& name, int32_t max) {
  if (!fields.Has(name)) fields.Complain(InvalidArgument("%s is missing; add it", name));
  return fields.Integer(name, 1, max).value_or(1);
}

int32_t LayerCount(ConfigFields& fields) {
  return Count(fields, "num_hidden_layers", kMaxModelLayers);
}

std::string NameInLayer(const ConfigFields& fields, std::optional<int32_t> layer,
                        const char* name) {
  if (!layer) return name;
  const std::string own = absl::StrCat("per_layer_config.", *layer, ".", name);
  return fields.Mentions(own) ? own : name;
}

LayerShape GroupedHeads(ConfigFields& fields, std::optional<int32_t> layer) {
  LayerShape shape = QueryHeads(fields, layer);
  shape.kv_heads = fields.Integer(NameInLayer(fields, layer, "num_key_value_heads"), 1, kMaxHeads)
                       .value_or(shape.query_heads);
  shape.key_dim = HeadDim(fields, NameInLayer(fields, layer, "head_dim"), shape.query_heads);
  shape.value_dim = shape.key_dim;
  shape.scale = 1 / std::sqrt(shape.key_dim);
  return shape;
}

LayerShape LatentHeads(ConfigFields& fields, std::optional<int32_t> layer) {
  const auto dim = [&](const char* name) {
    return Count(fields, NameInLayer(fields, layer, name), kMaxDim);
  };
  LayerShape shape = QueryHeads(fields, layer);
  shape.latent = true;
  shape.value_dim = dim("kv_lora_rank");
  shape.key_dim = shape.value_dim + dim("qk_rope_head_dim");
  shape.scale = 1 / std::sqrt(dim("qk_nope_head_dim") + dim("qk_rope_head_dim"));
  return shape;
}

LayerKind KindOf(ConfigFields& fields, const std::string& name) {
  const std::string type = fields.Text(name).value_or("null");
  for (const auto& [known, kind] : kLayerTypes) {
    if (type == known) return kind;
  }
  fields.Complain(Unimplemented(
      "%s is %s; only full_attention, sliding_attention, chunked_attention and layers without "
      "attention, such as linear_attention, are supported",
      name, Quote(type)));
  return LayerKind::kFull;
}

Pattern FullEvery(int32_t period, LayerKind between) {
  return [=](int32_t layer) { return (layer + 1) % period == 0 ? LayerKind::kFull : between; };
}

Pattern FullWhereListed(ConfigFields& fields, const char* name, int32_t first) {
  std::set<int32_t> listed;
  for (const std::string& item : fields.Items(name)) {
    listed.insert(fields.Integer(item, first, kMaxModelLayers).value_or(-1) - first);
  }
  return [listed](int32_t layer) {
    return listed.contains(layer) ? LayerKind::kFull : LayerKind::kNoAttention;
  };
}

Layers Stack(ConfigFields& fields, const LayerShape& shape, const Pattern& pattern) {
  Layers layers(LayerCount(fields), shape);
  for (int32_t layer = 0; layer < std::ssize(layers); ++layer) layers[layer].kind = pattern(layer);
  return layers;
}

Layers StackByType(ConfigFields& fields, const LayerShape& shape, const Pattern& pattern) {
  const std::vector<std::string> types = fields.Items("layer_types");
  if (types.empty()) return Stack(fields, shape, pattern);
  if (std::ssize(types) < LayerCount(fields)) {
    fields.Complain(InvalidArgument("layer_types has %d entries, but num_hidden_layers is %d",
                                    types.size(), LayerCount(fields)));
    return {shape};
  }
  return Stack(fields, shape, [&](int32_t layer) { return KindOf(fields, types[layer]); });
}

}  // namespace quire
