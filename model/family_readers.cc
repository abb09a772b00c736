#include "model/family_readers.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/model_shape.h"
#include "util/errors.h"
#include "util/printable.h"

namespace quire::readers {
namespace {

using enum LayerKind;

Pattern All(LayerKind kind) {
  return [kind](int32_t /*layer*/) { return kind; };
}

LayerKind WindowIf(bool windowed) { return windowed ? kWindow : kFull; }

int32_t Period(ConfigFields& fields, const char* name) {
  return Count(fields, name, kMaxModelLayers);
}

int32_t LayerNumber(ConfigFields& fields, const char* name) {
  return fields.Integer(name, 0, kMaxModelLayers).value_or(0);
}

// Qwen's files give a sliding_window whether or not it is used.
LayerShape QwenHeads(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  if (!fields.Flag("use_sliding_window").value_or(false)) shape.window = 0;
  return shape;
}

LayerShape GraniteHeads(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  shape.scale = fields.Number("attention_multiplier").value_or(1);
  return shape;
}

LayerShape GemmaHeads(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  shape.scale = 1 / std::sqrt(fields.Number("query_pre_attn_scalar").value_or(256));
  return shape;
}

// GPT-2 has its own names for the sizes, and can leave its scores unscaled.
LayerShape Gpt2Heads(ConfigFields& fields) {
  for (const auto& [usual, own] : {std::pair{"num_hidden_layers", "n_layer"},
                                   {"num_attention_heads", "n_head"},
                                   {"hidden_size", "n_embd"}}) {
    if (!fields.Has(usual)) fields.Add(usual, std::to_string(Count(fields, own, kMaxDim)));
  }
  LayerShape shape = GroupedHeads(fields);
  if (!fields.Flag("scale_attn_weights").value_or(true)) shape.scale = 1;
  return shape;
}

// Whether a layer has rotary embedding, for which no_rope_layers lists a 1.
std::function<bool(int32_t)> Rotates(ConfigFields& fields) {
  return [&fields, listed = fields.Items("no_rope_layers"),
          period = Period(fields, "no_rope_layer_interval")](int32_t layer) {
    return layer < std::ssize(listed) ? fields.Integer(listed[layer], 0, 1) != 0
                                      : (layer + 1) % period != 0;
  };
}

// Each of the last num_kv_shared_layers reads the last earlier layer of its kind.
void ShareLastLayersKeys(ConfigFields& fields, Layers& layers) {
  const auto count = static_cast<int32_t>(layers.size());
  const int32_t first = count - fields.Integer("num_kv_shared_layers", 0, count - 1).value_or(0);
  for (int32_t layer = first; layer < count; ++layer) {
    for (int32_t owner = 0; owner < first; ++owner) {
      if (layers[owner].kind == layers[layer].kind) layers[layer].keys_from = owner;
    }
    if (!layers[layer].keys_from) {
      fields.Complain(InvalidArgument(
          "num_kv_shared_layers is %d, which leaves layer %d none of its type to read; lower it",
          count - first, layer));
    }
  }
}

// DeepSeek multiplies its scale by the square of YaRN's magnitude correction.
double YarnGain(ConfigFields& fields) {
  const std::string rope = fields.Has("rope_scaling") ? "rope_scaling." : "rope_parameters.";
  const std::string type = fields.Has(rope + "rope_type") ? "rope_type" : "type";
  if (fields.Text(rope + type).value_or("default") == "default") return 1;
  const double factor = std::max(fields.Number(rope + "factor").value_or(1), 1.0);
  const double strength = fields.Number(rope + "mscale_all_dim").value_or(0);
  return std::pow(1 + 0.1 * strength * std::log(factor), 2);
}

LayerShape StatedLayer(ConfigFields& fields, int32_t layer) {
  const auto own = [&](const char* name) { return NameInLayer(fields, layer, name); };
  LayerShape shape;
  if (fields.Has(own("kv_lora_rank"))) {
    shape = LatentHeads(fields, layer);
  } else {
    shape = GroupedHeads(fields, layer);
    shape.value_dim = fields.Integer(own("v_head_dim"), 1, kMaxDim).value_or(shape.key_dim);
  }
  shape.scale = fields.Number(own("scale")).value_or(shape.scale);
  shape.soft_cap = fields.Number(own("soft_cap")).value_or(0);
  shape.has_sinks = fields.Flag(own("sinks")).value_or(false);
  shape.keys_from = fields.Integer(own("keys_from"), 0, kMaxModelLayers);
  return shape;
}

}  // namespace

Layers Llama(ConfigFields& fields) { return Stack(fields, GroupedHeads(fields), All(kFull)); }

Layers Granite(ConfigFields& fields) { return Stack(fields, GraniteHeads(fields), All(kFull)); }

Layers Gpt2(ConfigFields& fields) {
  Layers layers = Stack(fields, Gpt2Heads(fields), All(kFull));
  if (fields.Flag("scale_attn_by_inverse_layer_idx").value_or(false)) {
    for (int32_t layer = 0; layer < std::ssize(layers); ++layer) layers[layer].scale /= layer + 1;
  }
  return layers;
}

Layers GptBigCode(ConfigFields& fields) {
  LayerShape shape = Gpt2Heads(fields);
  if (fields.Flag("multi_query").value_or(true)) shape.kv_heads = 1;
  return Stack(fields, shape, All(kFull));
}

Layers Falcon(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  if (fields.Flag("new_decoder_architecture").value_or(false)) {
    shape.kv_heads = fields.Integer("num_kv_heads", 1, kMaxHeads).value_or(shape.query_heads);
  } else if (fields.Flag("multi_query").value_or(true)) {
    shape.kv_heads = 1;
  }
  return Stack(fields, shape, All(kFull));
}

Layers Mixtral(ConfigFields& fields) {
  const LayerShape shape = GroupedHeads(fields);
  return Stack(fields, shape, All(WindowIf(shape.window > 0)));
}

Layers Mistral(ConfigFields& fields) {
  const LayerShape shape = GroupedHeads(fields);
  return StackByType(fields, shape, All(WindowIf(shape.window > 0)));
}

Layers Qwen2(ConfigFields& fields) {
  const LayerShape shape = QwenHeads(fields);
  const int32_t first = LayerNumber(fields, "max_window_layers");
  return StackByType(fields, shape,
                     [&](int32_t layer) { return WindowIf(shape.window > 0 && layer >= first); });
}

Layers Qwen2Moe(ConfigFields& fields) {
  const LayerShape shape = QwenHeads(fields);
  const int32_t end = LayerNumber(fields, "max_window_layers");
  return StackByType(fields, shape, [&](int32_t layer) {
    return WindowIf(shape.window > 0 && layer < end && layer % 2 == 0);
  });
}

Layers Qwen3Moe(ConfigFields& fields) {
  const LayerShape shape = QwenHeads(fields);
  return Stack(fields, shape, All(WindowIf(shape.window > 0)));
}

Layers SmolLm3(ConfigFields& fields) {
  const LayerShape shape = QwenHeads(fields);
  const auto rotates = Rotates(fields);
  return StackByType(fields, shape,
                     [&](int32_t layer) { return WindowIf(shape.window > 0 && !rotates(layer)); });
}

Layers Cohere2(ConfigFields& fields) {
  // Beside layer_types, EXAONE's pattern may be letters.
  const int32_t period = fields.Has("layer_types") ? 1 : Period(fields, "sliding_window_pattern");
  return StackByType(fields, GroupedHeads(fields), FullEvery(period, kWindow));
}

Layers Gemma2(ConfigFields& fields) {
  LayerShape shape = GemmaHeads(fields);
  shape.soft_cap = fields.Number("attn_logit_softcapping").value_or(0);
  return StackByType(fields, shape, FullEvery(2, kWindow));
}

Layers Gemma3(ConfigFields& fields) {
  LayerShape shape = GemmaHeads(fields);
  shape.sees_spans = true;
  return StackByType(fields, shape, FullEvery(Period(fields, "sliding_window_pattern"), kWindow));
}

Layers Gemma3n(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  shape.scale = 1;
  Layers layers = StackByType(fields, shape, FullEvery(5, kWindow));
  ShareLastLayersKeys(fields, layers);
  return layers;
}

Layers Gemma4(ConfigFields& fields) {
  Layers layers = StackByType(fields, {}, FullEvery(6, kWindow));
  layers.back().kind = kFull;  // Whatever the file says.
  for (int32_t layer = 0; layer < std::ssize(layers); ++layer) {
    LayerShape shape = GroupedHeads(fields, layer);
    shape.kind = layers[layer].kind;
    shape.sees_spans =
        shape.kind == kWindow && fields.Text("use_bidirectional_attention") == "vision";
    shape.scale = 1;
    if (shape.kind == kFull && !fields.Mentions("per_layer_config")) {
      shape.value_dim = shape.key_dim = fields.Integer("global_head_dim", 1, kMaxDim).value_or(512);
      if (fields.Flag("attention_k_eq_v").value_or(false)) {
        shape.kv_heads =
            fields.Integer("num_global_key_value_heads", 1, kMaxHeads).value_or(shape.kv_heads);
      }
    }
    layers[layer] = shape;
  }
  ShareLastLayersKeys(fields, layers);
  return layers;
}

Layers GptOss(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  shape.has_sinks = true;
  return StackByType(fields, shape, FullEvery(2, kWindow));
}

Layers MiMo(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  shape.value_dim = Count(fields, "v_head_dim", kMaxDim);
  if (const std::optional<int32_t> earlier = fields.Integer("sliding_window_size", 0, kMaxWindow)) {
    shape.window = *earlier + 1;
  }
  Layers layers = StackByType(
      fields, shape, [](int32_t layer) { return WindowIf(layer > 0 && (layer + 1) % 6 != 0); });
  for (LayerShape& layer : layers) {
    if (layer.kind != kWindow) continue;
    layer.kv_heads *= 2;
    layer.has_sinks = true;
  }
  return layers;
}

Layers MuseGlimmer(ConfigFields& fields) {
  const int32_t last = LayerCount(fields) - 1;
  return StackByType(fields, GroupedHeads(fields),
                     [last](int32_t layer) { return WindowIf((last - layer) % 4 != 0); });
}

Layers Llama4(ConfigFields& fields) {
  const LayerShape shape = GroupedHeads(fields);
  const auto rotates = Rotates(fields);
  return StackByType(fields, shape, [&](int32_t layer) {
    return shape.chunk > 0 && rotates(layer) ? kChunk : kFull;
  });
}

Layers DeepSeek(ConfigFields& fields) {
  LayerShape shape = LatentHeads(fields);
  shape.scale *= YarnGain(fields);
  return Stack(fields, shape, All(kFull));
}

Layers Qwen3Next(ConfigFields& fields) {
  const int32_t period = fields.Integer("full_attention_interval", 1, kMaxModelLayers).value_or(4);
  return StackByType(fields, GroupedHeads(fields), FullEvery(period, kNoAttention));
}

Layers KimiLinear(ConfigFields& fields) {
  constexpr const char* kListed = "linear_attn_config.full_attn_layers";
  if (fields.Has(kListed)) {
    return StackByType(fields, LatentHeads(fields), FullWhereListed(fields, kListed, 1));
  }
  return StackByType(fields, LatentHeads(fields), [](int32_t layer) {
    return layer > 0 && layer % 4 == 0 ? kFull : kNoAttention;
  });
}

// The list of blocks, or the pattern that has a letter for each, also gives their number.
Layers NemotronH(ConfigFields& fields) {
  LayerShape shape = GroupedHeads(fields);
  Layers layers;
  for (const std::string& block :
       fields.Items(fields.Has("layer_types") ? "layer_types" : "layers_block_type")) {
    shape.kind = KindOf(fields, block);
    layers.push_back(shape);
  }
  if (!layers.empty()) return layers;
  const std::string pattern = fields.Text("hybrid_override_pattern").value_or("");
  if (pattern.empty() || pattern.find_first_not_of("*me-") != std::string::npos) {
    fields.Complain(InvalidArgument(
        "hybrid_override_pattern is %s, but must have one of *, M, E and - for each layer",
        Quote(pattern)));
  }
  for (const char letter : pattern.substr(0, kMaxModelLayers + 1)) {
    shape.kind = letter == '*' ? kFull : kNoAttention;
    layers.push_back(shape);
  }
  return layers;
}

Layers Bamba(ConfigFields& fields) {
  return Stack(fields, GroupedHeads(fields), FullWhereListed(fields, "attn_layer_indices", 0));
}

Layers Jamba(ConfigFields& fields) {
  const int32_t period = Period(fields, "attn_layer_period");
  const int32_t offset = LayerNumber(fields, "attn_layer_offset");
  return Stack(fields, GroupedHeads(fields),
               [=](int32_t layer) { return layer % period == offset ? kFull : kNoAttention; });
}

Layers GraniteHybrid(ConfigFields& fields) {
  return StackByType(fields, GraniteHeads(fields), All(kNoAttention));
}

Layers Lfm2(ConfigFields& fields) {
  const bool listed = fields.Has("full_attn_idxs");
  return StackByType(fields, GroupedHeads(fields),
                     listed ? FullWhereListed(fields, "full_attn_idxs", 0) : All(kFull));
}

Layers Stated(ConfigFields& fields) {
  std::vector<LayerKind> kinds;
  for (const std::string& type : fields.Items("layer_types")) kinds.push_back(KindOf(fields, type));
  fields.Integer("hidden_size", 1, kMaxDim);  // It may stand beside head_dim, to no effect.
  Layers layers;
  for (int32_t layer = 0; layer < LayerCount(fields); ++layer) {
    LayerShape& shape = layers.emplace_back(StatedLayer(fields, layer));
    const LayerKind usual = shape.chunk > 0 ? kChunk : WindowIf(shape.window > 0);
    shape.kind = kinds.empty() ? usual : kinds[layer % kinds.size()];
    if (kinds.empty() && shape.chunk > 0 && shape.window > 0) {
      fields.Complain(InvalidArgument(
          "there is a sliding_window and an attention_chunk_size; add layer_types"));
    }
  }
  return layers;
}

}  // namespace quire::readers
