#include "model/model_shape.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "util/printable.h"

namespace quire {
namespace {

// As in "layers 0-4, 6". Evenly spaced ones are "layers 1, 3, ..., 35".
std::string NameLayers(const std::vector<int32_t>& layers) {
  if (layers.size() == 1) return absl::StrCat("layer ", layers[0]);
  const int32_t step = layers[1] - layers[0];
  const auto uneven = [step](int32_t layer, int32_t next) { return next - layer != step; };
  if (step > 1 && layers.size() > 4 && std::ranges::adjacent_find(layers, uneven) == layers.end()) {
    return absl::StrFormat("layers %d, %d, ..., %d", layers[0], layers[1], layers.back());
  }
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) ++last;
    runs.push_back(first == last ? absl::StrCat(layers[first])
                                 : absl::StrCat(layers[first], "-", layers[last]));
  }
  return "layers " + absl::StrJoin(runs, ", ");
}

std::string Describe(const ModelGroup& group) {
  const AttentionConfig& config = group.config;
  std::string text = config.latent
                         ? absl::StrFormat("%d heads, latent", config.query_heads)
                         : absl::StrFormat("%d/%d heads,", config.query_heads, config.kv_heads);
  absl::StrAppend(&text, " dim ", config.key_dim);
  if (config.value_dim != config.key_dim) absl::StrAppend(&text, "/", config.value_dim);
  if (config.window.left >= 0) {
    absl::StrAppend(&text, group.chunk > 0 ? ", chunks of " : ", window ", config.window.left + 1);
  }
  absl::StrAppendFormat(&text, ", scale %.4g", group.scale);
  if (group.soft_cap > 0) absl::StrAppend(&text, ", soft cap ", group.soft_cap);
  if (group.has_sinks) text += ", sinks";
  if (group.sees_spans) text += ", bidirectional images";
  return text;
}

}  // namespace

int32_t ModelShape::num_layers() const {
  size_t count = borrowed_keys.size() + without_attention.size();
  for (const ModelGroup& group : groups) count += group.layers.size();
  return static_cast<int32_t>(count);
}

bool ModelShape::Attends(int32_t layer) const {
  return layer >= 0 && layer < num_layers() && std::ranges::count(without_attention, layer) == 0;
}

std::vector<int32_t> ModelShape::AttentionLayers() const {
  std::vector<int32_t> layers;
  for (int32_t layer = 0; layer < num_layers(); ++layer) {
    if (Attends(layer)) layers.push_back(layer);
  }
  return layers;
}

int32_t ModelShape::KeysOf(int32_t layer) const {
  const auto borrowed = borrowed_keys.find(layer);
  return borrowed == borrowed_keys.end() ? layer : borrowed->second;
}

const ModelGroup& ModelShape::GroupOf(int32_t layer) const {
  return *std::ranges::find_if(groups, [owner = KeysOf(layer)](const ModelGroup& group) {
    return std::ranges::count(group.layers, owner) > 0;
  });
}

std::string Describe(const ModelShape& model) {
  std::string text = absl::StrFormat("%s: %d layers", Printable(model.name), model.num_layers());
  for (const ModelGroup& group : model.groups) {
    absl::StrAppend(&text, "\n  ", NameLayers(group.layers), ": ", Describe(group));
  }
  std::map<int32_t, std::vector<int32_t>> borrowers;
  for (const auto& [layer, owner] : model.borrowed_keys) borrowers[owner].push_back(layer);
  for (const auto& [owner, layers] : borrowers) {
    absl::StrAppend(&text, "\n  ", NameLayers(layers), ": the keys of layer ", owner);
  }
  if (!model.without_attention.empty()) {
    absl::StrAppend(&text, "\n  ", NameLayers(model.without_attention), ": no attention");
  }
  if (!model.placeholder_ids.empty()) {
    absl::StrAppend(&text, "\n  placeholder ids: ", absl::StrJoin(model.placeholder_ids, ", "));
  }
  return text;
}

}  // namespace quire
