// What attention needs to know of a model: its layers' heads, dims, masks and score options.

#pragma once

#include <cstdint>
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

  friend bool operator==(const ModelGroup&, const ModelGroup&) = default;
};

struct ModelShape {
  std::string name;
  std::vector<ModelGroup> groups = {};  // Together they name layers 0 .. N-1, each once.

  int32_t num_layers() const;
  // REQUIRES: 0 <= layer < num_layers().
  const ModelGroup& GroupOf(int32_t layer) const;

  friend bool operator==(const ModelShape&, const ModelShape&) = default;
};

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
