// To add a family, add a row. tests/model/test_families.py then compares it with Transformers.

#include "model/families.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "model/family_readers.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using namespace readers;  // NOLINT(google-build-using-namespace): the table names them all.

struct Family {
  const char* type;
  Layers (*read)(ConfigFields&);
  const char* defaults = "";  // What a file means by leaving a field out.
  const char* ignored = "";   // Fields that `read` would follow, but this family's modules do not.
};

// The text models inside multimodal ones are saved without any field that has its default value, so
// those families have defaults for the sizes too. For the others a missing size is an error.
constexpr const char* kLlama = "num_hidden_layers=32 num_attention_heads=32 hidden_size=4096";
constexpr const char* kMistral =
    "num_hidden_layers=32 num_attention_heads=32 hidden_size=4096 num_key_value_heads=8 "
    "sliding_window=4096";
constexpr const char* kQwen2 =
    "num_hidden_layers=32 num_attention_heads=32 hidden_size=4096 num_key_value_heads=32 "
    "sliding_window=4096 max_window_layers=28";
constexpr const char* kQwen3 =
    "num_key_value_heads=32 head_dim=128 sliding_window=4096 max_window_layers=28";
constexpr const char* kQwen2Vl = "num_key_value_heads=8 sliding_window=4096 max_window_layers=80";
constexpr const char* kGemma2 =
    "num_hidden_layers=26 num_attention_heads=8 num_key_value_heads=4 head_dim=256 "
    "sliding_window=4096 attn_logit_softcapping=50";
constexpr const char* kGemma3 =
    "num_hidden_layers=26 num_attention_heads=8 num_key_value_heads=4 head_dim=256 "
    "sliding_window=4096 sliding_window_pattern=6";
constexpr const char* kOneFullInFour = "sliding_window=4096 sliding_window_pattern=4";
constexpr const char* kOwnHeads = "head_dim num_key_value_heads";

constexpr Family kFamilies[] = {
    {"apertus", Llama},
    {"arcee", Llama},
    {"bamba", Bamba, "num_key_value_heads=8"},
    {"cohere", Llama},
    {"cohere2", Cohere2, kOneFullInFour},
    {"deepseek_v2", DeepSeek},
    {"deepseek_v3", DeepSeek},
    {"ernie4_5", Llama, "num_key_value_heads=2 head_dim=128"},
    {"ernie4_5_moe", Llama, "num_key_value_heads=4"},
    {"exaone4", Cohere2, "num_key_value_heads=32 sliding_window=4096 sliding_window_pattern=4"},
    {"falcon", Falcon, "", kOwnHeads},
    {"falcon_h1", Llama, "num_key_value_heads=8"},
    {"gemma", Llama, "num_key_value_heads=16 head_dim=256"},
    {"gemma2", Gemma2, kGemma2},
    {"gemma3_text", Gemma3, kGemma3},
    {"gemma3n_text", Gemma3n,
     "num_key_value_heads=2 head_dim=256 sliding_window=512 num_kv_shared_layers=15"},
    {"gemma4_text", Gemma4, "num_key_value_heads=4 head_dim=256 sliding_window=512"},
    {"gemma4_unified_text", Gemma4, "num_key_value_heads=4 head_dim=256 sliding_window=1024"},
    {"glm", Llama, "num_key_value_heads=2 head_dim=128"},
    {"glm4", Llama, "num_key_value_heads=2 head_dim=128"},
    {"glm4_moe", Llama, "num_key_value_heads=8"},
    {"glm4_moe_lite", DeepSeek},
    {"glm4v_moe_text", Llama, "num_key_value_heads=8"},
    {"glm4v_text", Llama, "num_key_value_heads=2"},
    {"gpt2", Gpt2, "", kOwnHeads},
    {"gpt_bigcode", GptBigCode, "", kOwnHeads},
    {"gpt_neox", Llama, "", kOwnHeads},
    {"gpt_oss", GptOss, "num_key_value_heads=8 head_dim=64 sliding_window=128"},
    {"granite", Granite},
    {"granitemoe", Granite},
    {"granitemoehybrid", GraniteHybrid},
    {"hunyuan_v1_dense", Llama},
    {"hunyuan_v1_moe", Llama},
    {"hy_v3", Llama, "num_key_value_heads=8 head_dim=128"},
    {"jamba", Jamba, "num_key_value_heads=8 attn_layer_period=8 attn_layer_offset=4"},
    {"kimi_linear", KimiLinear},
    {"lfm2", Lfm2, "num_key_value_heads=8"},
    {"lfm2_moe", Lfm2, "num_key_value_heads=8"},
    {"llama", Llama, kLlama},
    {"llama4_text", Llama4,
     "num_hidden_layers=48 num_attention_heads=40 num_key_value_heads=8 head_dim=128 "
     "attention_chunk_size=8192 no_rope_layer_interval=4"},
    {"mimo_v2_flash", MiMo, "num_key_value_heads=4 head_dim=192 v_head_dim=128 sliding_window=129"},
    {"minicpm3", DeepSeek},
    {"minimax_m2", Llama, "num_key_value_heads=8 head_dim=128"},
    {"ministral", Mistral, kMistral},
    {"ministral3", Mixtral, "num_key_value_heads=8 head_dim=128"},
    {"mistral", Mistral, kMistral},
    {"mistral4", DeepSeek,
     "rope_parameters.type=yarn rope_parameters.factor=128 rope_parameters.mscale_all_dim=1"},
    {"mixtral", Mixtral, "num_key_value_heads=8"},
    {"muse_glimmer_text", MuseGlimmer, "num_key_value_heads=2 head_dim=128 sliding_window=2048"},
    {"nemotron", Llama},
    {"nemotron_h", NemotronH, "num_key_value_heads=8 head_dim=128"},
    {"olmo", Llama},
    {"olmo2", Llama},
    {"olmo3", Cohere2, kOneFullInFour, "sliding_window_pattern"},
    {"olmoe", Llama},
    {"opt", Llama, "", kOwnHeads},
    {"phi", Llama},
    {"phi3", Mixtral},
    {"phimoe", Mixtral, "num_key_value_heads=8"},
    {"qwen2", Qwen2, kQwen2},
    {"qwen2_5_vl_text", Qwen2, kQwen2Vl},
    {"qwen2_moe", Qwen2Moe, "num_key_value_heads=16 sliding_window=4096 max_window_layers=28"},
    {"qwen2_vl_text", Qwen2, kQwen2Vl},
    {"qwen3", Qwen2, kQwen3},
    {"qwen3_5_moe_text", Qwen3Next, "num_key_value_heads=2 head_dim=256"},
    {"qwen3_5_text", Qwen3Next, "num_key_value_heads=4 head_dim=256"},
    {"qwen3_moe", Qwen3Moe, "num_key_value_heads=4 sliding_window=4096"},
    {"qwen3_next", Qwen3Next, "num_key_value_heads=2 head_dim=256"},
    {"qwen3_vl_moe_text", Llama, "num_key_value_heads=16"},
    {"qwen3_vl_text", Llama, "num_key_value_heads=32 head_dim=128"},
    {"seed_oss", Llama, "num_key_value_heads=8 head_dim=128"},
    {"smollm3", SmolLm3, "num_key_value_heads=4 no_rope_layer_interval=4"},
    {"stablelm", Llama, "num_key_value_heads=32"},
    {"starcoder2", Mixtral, "num_key_value_heads=2"},
};

// A model that feeds images or sound to a text model, as runs of a placeholder token.
struct Multimodal {
  const char* type;
  const char* text_type;  // Unless its text_config names one.
  // The default ids, in the order of kMedia; 0 for a medium that it does not take.
  int32_t placeholders[3];
};

constexpr const char* kMedia[] = {"image", "video", "audio"};

constexpr Multimodal kMultimodals[] = {
    {"aya_vision", "cohere2", {255036}},
    {"cohere2_vision", "cohere2", {255036}},
    {"gemma3", "gemma3_text", {262144}},
    {"gemma3n", "gemma3n_text", {262145, 0, 262273}},
    {"gemma4", "gemma4_text", {258880, 258884, 258881}},
    {"gemma4_unified", "gemma4_unified_text", {258880, 258884, 258881}},
    {"glm4v", "glm4v_text", {151343, 151344}},
    {"glm4v_moe", "glm4v_moe_text", {151363, 151364}},
    {"idefics3", "llama", {128257}},
    {"internvl", "qwen2", {151667}},
    {"kimi_k25", "deepseek_v3", {163605, 163840}},
    {"lfm2_vl", "lfm2", {396}},
    {"llama4", "llama4_text", {200092}},
    {"llava", "llama", {32000}},
    {"llava_next", "llama", {32000}},
    {"llava_onevision", "qwen2", {151646, 151647}},
    {"mistral3", "mistral", {10}},
    {"muse_glimmer", "muse_glimmer_text", {200092, 200091}},
    {"qwen2_5_vl", "qwen2_5_vl_text", {151655, 151656}},
    {"qwen2_audio", "qwen2", {0, 0, 151646}},
    {"qwen2_vl", "qwen2_vl_text", {151655, 151656}},
    {"qwen3_5", "qwen3_5_text", {248056, 248057}},
    {"qwen3_5_moe", "qwen3_5_moe_text", {248056, 248057}},
    {"qwen3_vl", "qwen3_vl_text", {151655, 151656}},
    {"qwen3_vl_moe", "qwen3_vl_moe_text", {151655, 151656}},
    {"smolvlm", "llama", {128257}},
};

constexpr int32_t kMaxTokenId = std::numeric_limits<int32_t>::max();
constexpr const char* kStateTheShape =
    "state the shape in a small file without model_type, as docs/models.md shows";

template <typename Row, size_t kRows>
const Row* Find(const Row (&table)[kRows], std::string_view type) {
  if (type == "kimi_k2") type = "deepseek_v3";  // As Transformers reads it.
  const Row* row = std::ranges::find(table, type, &Row::type);
  return row == std::end(table) ? nullptr : row;
}

// Serving such a model as if it had plain attention would give wrong results.
absl::Status RefuseOtherAttention(ConfigFields& fields, const std::string& type) {
  const auto refuse = [](const char* name, const char* what) {
    return Unimplemented(
        "%s means that the model has %s; the cache computes only causal full, sliding-window "
        "and latent attention, and Llama 4's chunks",
        name, what);
  };
  if (fields.Has("attention_chunk_size") && type != "llama4_text") {
    return refuse("attention_chunk_size", "chunked attention");
  }
  for (const char* name : {"index_topk", "index_topk_blocks"}) {
    if (fields.Has(name)) return refuse(name, "sparse attention");
  }
  if (fields.Flag("alibi") == true) return refuse("alibi", "a bias by distance");
  if (fields.Flag("add_cross_attention") == true) {
    return refuse("add_cross_attention", "attention to an encoder");
  }
  if (fields.Flag("is_causal") == false) return refuse("is_causal", "bidirectional attention");
  const std::string bidirectional = fields.Text("use_bidirectional_attention").value_or("false");
  if (bidirectional != "false" && bidirectional != "vision") {
    return refuse("use_bidirectional_attention", "bidirectional attention");
  }
  return absl::OkStatus();
}

absl::StatusOr<Layers> ReadFamily(ConfigFields& fields, const std::string& type) {
  QUIRE_RETURN_IF_ERROR(RefuseOtherAttention(fields, type));
  const Family* family = Find(kFamilies, type);
  if (family == nullptr) {
    return Unimplemented("model_type is %s, whose attention Quire does not know; %s", Quote(type),
                         kStateTheShape);
  }
  for (const auto name : absl::StrSplit(family->ignored, ' ')) fields.Remove(std::string(name));
  fields.AddDefaults(family->defaults);
  Layers layers = family->read(fields);
  QUIRE_RETURN_IF_ERROR(fields.status());
  if (const std::optional<std::string> name = fields.FirstUnread("per_layer_config.")) {
    return Unimplemented("Quire does not know what %s does to a %s model; %s", Printable(*name),
                         type, kStateTheShape);
  }
  return layers;
}

absl::StatusOr<Layers> ReadTextModel(const ConfigFields& whole, const Multimodal& model) {
  // Earlier releases of Transformers saved some text models' fields at the top.
  if (!whole.Has("text_config") && !whole.Has("num_hidden_layers")) {
    return InvalidArgument("text_config is missing; give the model's whole config.json");
  }
  ConfigFields fields = whole.Has("text_config") ? whole.Inside("text_config") : whole;
  const std::string type = fields.Text("model_type").value_or(model.type);
  return ReadFamily(fields, type == model.type ? model.text_type : type);
}

std::vector<int32_t> PlaceholderIds(ConfigFields& fields, const Multimodal* model) {
  std::set<int32_t> ids;
  for (size_t medium = 0; medium < std::size(kMedia); ++medium) {
    bool given = false;
    for (const char* suffix : {"_token_id", "_token_index"}) {
      // A negative id, as LLaVA's -200, is a token like any other to the cache.
      const std::optional<int32_t> id =
          fields.Integer(absl::StrCat(kMedia[medium], suffix), -kMaxTokenId, kMaxTokenId);
      if (id) ids.insert(*id);
      given = given || id;
    }
    if (!given && model != nullptr && model->placeholders[medium] != 0) {
      ids.insert(model->placeholders[medium]);
    }
  }
  for (const std::string& item : fields.Items("placeholder_ids")) {
    if (const auto id = fields.Integer(item, -kMaxTokenId, kMaxTokenId)) ids.insert(*id);
  }
  return {ids.begin(), ids.end()};
}

absl::StatusOr<Layers> ReadStatedShape(ConfigFields& fields) {
  Layers layers = Stated(fields);
  QUIRE_RETURN_IF_ERROR(fields.status());
  if (const std::optional<std::string> name = fields.FirstUnread("")) {
    return InvalidArgument(
        "%s has no effect in a stated shape, which is what a file without model_type is; add the "
        "model_type, or keep to the fields that docs/models.md lists",
        Printable(*name));
  }
  return layers;
}

}  // namespace

absl::StatusOr<ModelLayers> ReadLayers(ConfigFields fields) {
  const std::string type = fields.Text("model_type").value_or("");
  const Multimodal* multimodal = Find(kMultimodals, type);
  ModelLayers model = {.layers = {}, .placeholder_ids = PlaceholderIds(fields, multimodal)};
  QUIRE_RETURN_IF_ERROR(fields.status());
  if (type.empty()) {
    QUIRE_ASSIGN_OR_RETURN(model.layers, ReadStatedShape(fields));
  } else if (multimodal != nullptr) {
    QUIRE_ASSIGN_OR_RETURN(model.layers, ReadTextModel(fields, *multimodal));
  } else {
    QUIRE_ASSIGN_OR_RETURN(model.layers, ReadFamily(fields, type));
  }
  return model;
}

std::vector<std::string> ModelTypes() {
  std::vector<std::string> types;
  for (const Family& family : kFamilies) types.emplace_back(family.type);
  for (const Multimodal& model : kMultimodals) types.emplace_back(model.type);
  return types;
}

}  // namespace quire
