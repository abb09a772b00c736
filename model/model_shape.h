// What attention needs to know of a model: its layers' heads, dims, masks and score options.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "quire/types.h"

namespace quire {

inline constexpr int32_t kMaxModelLayers = 1024;

// Layers that attend alike.
struct ModelGroup {
  AttentionConfig config = {};  // Causal, with table_form kTable.
  std::vector<int32_t> layers = {};
  float scale = 0;
  float soft_cap = 0;
  bool has_sinks = false;  // Their values are weights, so they are not part of the shape.
  // As in LayerGroup. With a chunk, config.window.left is chunk - 1.
  int32_t chunk = 0;
  bool sees_spans = false;

  friend bool operator==(const ModelGroup&, const ModelGroup&) = default;
};

// Layers have the model's own numbers. Each stores keys, borrows them, or has no attention.
struct ModelShape {
  std::string name;
  std::vector<ModelGroup> groups = {};            // The layers that store keys, and so take pages.
  std::map<int32_t, int32_t> borrowed_keys = {};  // A layer, and the earlier one that it reads.
  std::vector<int32_t> without_attention = {};    // Such as Mamba and linear layers; ascending.
  std::vector<int32_t> placeholder_ids = {};      // Tokens for images, video and audio; ascending.

  int32_t num_layers() const;
  // False for a number that is no layer, too.
  bool Attends(int32_t layer) const;
  std::vector<int32_t> AttentionLayers() const;
  // The layer that stores the keys which `layer` attends to. Most layers are their own.
  int32_t KeysOf(int32_t layer) const;
  // The group of KeysOf(layer). REQUIRES: Attends(layer).
  const ModelGroup& GroupOf(int32_t layer) const;

  friend bool operator==(const ModelShape&, const ModelShape&) = default;
};

// For people: the name, then a line for each kind of layer. There is no final newline.
std::string Describe(const ModelShape& model);

struct ModelOptions {
  int32_t layers = 0;           // Keeps the first so many; 0 keeps all.
  int32_t tensor_parallel = 1;  // Keeps one rank's share of the heads.
  DType query_type = DType::kBFloat16;
  std::optional<DType> kv_type = {};  // Without it, query_type.
  int32_t page_size = 16;
};

// The names of the built-in shapes.
std::vector<std::string> ModelPresets();

// `model` is one of ModelPresets(), a Hugging Face config.json, or the folder that holds one.
absl::StatusOr<ModelShape> LoadModel(const std::string& model, const ModelOptions& options = {});

// Reads the decoded text of a config.json. `name` names the shape, and the text in errors.
absl::StatusOr<ModelShape> ParseModelConfig(std::string_view text, const std::string& name,
                                            const ModelOptions& options = {});

}  // namespace quire
