#include <cmath>

#include "model/model_shape.h"
#include "tests/fuzz/fuzzer.h"
#include "util/text_file.h"

using quire::Require;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto text = quire::DecodeText({reinterpret_cast<const char*>(data), size});
  if (!text.ok()) return 0;
  const auto model = quire::ParseModelConfig(*text, "config.json");
  if (!model.ok()) return 0;
  Require(!model->AttentionLayers().empty(), "a model has a layer that attends");
  for (const int32_t layer : model->AttentionLayers()) {
    Require(model->KeysOf(layer) <= layer, "borrowed keys are an earlier layer's");
    const quire::ModelGroup& group = model->GroupOf(layer);
    Require(group.config.query_heads % group.config.kv_heads == 0, "KV heads divide query heads");
    Require(std::isfinite(group.scale) && group.scale > 0, "the scale is usable");
  }
  return 0;
}
