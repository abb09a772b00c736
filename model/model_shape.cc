#include "model/model_shape.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr size_t kMaxConfigBytes = 4 << 20;

// The fields of each model's config.json that bear on attention.
struct Preset {
  const char* name;
  const char* config;
};

constexpr const char* kGptOss120b = R"({"model_type": "gpt_oss", "num_hidden_layers": 36,
    "num_attention_heads": 64, "num_key_value_heads": 8})";
constexpr const char* kGemma3 = R"({"model_type": "gemma3_text", "num_hidden_layers": 62,
    "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
    "query_pre_attn_scalar": 168, "sliding_window": 1024})";

constexpr Preset kPresets[] = {
    {"tiny", R"({"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 64})"},
    {"tiny-hybrid", R"({"model_type": "gpt_oss", "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "sliding_window": 32})"},
    {"tiny-mla", R"({"num_hidden_layers": 2, "num_attention_heads": 4, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64})"},
    {"llama-3-8b", R"({"num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128})"},
    {"deepseek-v3", R"({"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "rope_scaling": {"factor": 40, "mscale_all_dim": 1}})"},
    {"gpt-oss", kGptOss120b},
    {"gpt-oss-20b", R"({"model_type": "gpt_oss", "num_hidden_layers": 24,
        "num_attention_heads": 64, "num_key_value_heads": 8})"},
    {"gpt-oss-120b", kGptOss120b},
    {"gemma-3", kGemma3},
    {"gemma-3-27b", kGemma3},
};

}  // namespace

int32_t ModelShape::num_layers() const {
  size_t count = 0;
  for (const ModelGroup& group : groups) count += group.layers.size();
  return static_cast<int32_t>(count);
}

const ModelGroup& ModelShape::GroupOf(int32_t layer) const {
  return *std::find_if(groups.begin(), groups.end(), [&](const ModelGroup& group) {
    return std::find(group.layers.begin(), group.layers.end(), layer) != group.layers.end();
  });
}

std::vector<std::string> ModelPresets() {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

absl::StatusOr<ModelShape> LoadModel(const std::string& model, const ModelOptions& options) {
  for (const Preset& preset : kPresets) {
    if (absl::EqualsIgnoreCase(model, preset.name)) {
      return ParseModelConfig(preset.config, preset.name, options);
    }
  }
  std::error_code error;
  std::filesystem::path path = model;
  if (!std::filesystem::exists(path, error) && !error) {
    return absl::NotFoundError(
        absl::StrFormat("the model \"%s\" is neither a file nor built in; give a config.json or "
                        "one of %s",
                        Printable(model), absl::StrJoin(ModelPresets(), ", ")));
  }
  if (std::filesystem::is_directory(path, error)) path /= "config.json";
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  return ParseModelConfig(text, model, options);
}

}  // namespace quire
