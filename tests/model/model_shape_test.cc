#include "model/model_shape.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>

namespace quire {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kClean[] =
    R"({"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2,
        "hidden_size": 1024})";

std::vector<ModelGroup> Parse(const std::string& text) {
  return ParseModelConfig(text, "config.json").value().groups;
}

TEST(ModelShapeTest, EveryPresetLoads) {
  for (const std::string& name : ModelPresets()) EXPECT_GT(LoadModel(name).value().num_layers(), 1);
  EXPECT_THAT(LoadModel("no-such-model").status().ToString(), HasSubstr("llama-3-8b"));
}

TEST(ModelShapeTest, DeepSeekIsLatentWithItsOwnScale) {
  const ModelGroup group = LoadModel("deepseek-v3", {.tensor_parallel = 8}).value().groups.at(0);
  EXPECT_EQ(
      group.config,
      (AttentionConfig{
          .query_heads = 16, .kv_heads = 1, .key_dim = 576, .value_dim = 512, .latent = true}));
  EXPECT_NEAR(group.scale, 0.135234, 1e-6);
}

TEST(ModelShapeTest, HybridModelsHaveAGroupForEachWindow) {
  const ModelShape gemma = LoadModel("gemma-3", {.layers = 7}).value();
  EXPECT_THAT(gemma.GroupOf(0).layers, ElementsAre(0, 1, 2, 3, 4, 6));
  EXPECT_EQ(gemma.GroupOf(0).config.window.left, 1023);
  EXPECT_EQ(gemma.GroupOf(5).config.window.left, -1);
  EXPECT_FLOAT_EQ(gemma.GroupOf(5).scale, 1 / std::sqrt(168.0F));

  const ModelShape oss = LoadModel("gpt-oss", {.layers = 4}).value();
  EXPECT_THAT(oss.GroupOf(0).layers, ElementsAre(0, 2));
  EXPECT_EQ(oss.GroupOf(0).config.window.left, 127);
  EXPECT_TRUE(oss.GroupOf(1).has_sinks);
}

TEST(ModelShapeTest, Llama4HasChunksAndGemma4HasImagesInItsWindowsAlone) {
  const ModelShape llama = ParseModelConfig(R"({"model_type": "llama4_text"})", "").value();
  EXPECT_EQ(llama.GroupOf(2).chunk, 8192);
  EXPECT_EQ(llama.GroupOf(3).chunk, 0);
  EXPECT_THAT(Describe(llama), HasSubstr("40/8 heads, dim 128, chunks of 8192"));

  const ModelShape gemma = ParseModelConfig(R"({"model_type": "gemma4", "text_config": {
      "num_hidden_layers": 6, "num_attention_heads": 8, "use_bidirectional_attention": "vision"}})",
                                            "")
                               .value();
  EXPECT_TRUE(gemma.GroupOf(4).sees_spans);
  EXPECT_FALSE(gemma.GroupOf(5).sees_spans);
}

TEST(ModelShapeTest, OnlyLayersThatStoreKeysAreInAGroup) {
  const ModelShape linear = LoadModel("tiny-linear").value();
  EXPECT_THAT(linear.groups.at(0).layers, ElementsAre(1, 3));
  EXPECT_THAT(linear.without_attention, ElementsAre(0, 2));
  EXPECT_THAT(LoadModel("tiny-linear", {.layers = 1}).status().ToString(),
              HasSubstr("none of its first 1 layers has attention"));

  const ModelShape shared = LoadModel("tiny-shared").value();
  EXPECT_THAT(shared.AttentionLayers(), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(shared.GroupOf(2).layers, ElementsAre(0));
  EXPECT_EQ(shared.KeysOf(3), 1);
}

TEST(ModelShapeTest, AStatedShapeIsDescribedAsItWasStated) {
  const ModelShape model = ParseModelConfig(R"({
      "num_hidden_layers": 15, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64,
      "layer_types": ["none", "sliding_attention", "full_attention"], "sliding_window": 32,
      "scale": 0.5, "placeholder_ids": [9, 7],
      "per_layer_config": {"02": {"v_head_dim": 32, "sinks": true, "soft_cap": 30},
                           "14": {"keys_from": 11}}})",
                                            "mine")
                               .value();
  EXPECT_EQ(Describe(model), R"(mine: 15 layers
  layers 1, 4, ..., 13: 8/2 heads, dim 64, window 32, scale 0.5
  layer 2: 8/2 heads, dim 64/32, scale 0.5, soft cap 30, sinks
  layers 5, 8, 11: 8/2 heads, dim 64, scale 0.5
  layer 14: the keys of layer 11
  layers 0, 3, ..., 12: no attention
  placeholder ids: 7, 9)");
}

TEST(ModelShapeTest, AMultimodalFileMayHaveItsTextModelAtTheTop) {
  const ModelShape model = ParseModelConfig(R"({"model_type": "qwen2_vl", "num_hidden_layers": 2,
      "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 1024,
      "image_token_id": 5})",
                                            "")
                               .value();
  EXPECT_EQ(model.groups, Parse(kClean));
  EXPECT_THAT(model.placeholder_ids, ElementsAre(5, 151656));
}

TEST(ModelShapeTest, RanksShareOrCopyKvHeads) {
  const auto config = [](int32_t ranks) {
    return LoadModel("llama-3-8b", {.tensor_parallel = ranks}).value().groups.at(0).config;
  };
  EXPECT_EQ(config(4).kv_heads, 2);
  EXPECT_EQ(config(16).kv_heads, 1);
  EXPECT_EQ(config(16).query_heads, 2);
  EXPECT_FALSE(LoadModel("llama-3-8b", {.tensor_parallel = 3}).ok());
  EXPECT_FALSE(LoadModel("llama-3-8b", {.layers = 33}).ok());
}

TEST(ModelShapeTest, OtherSpellingsReadLikeTheCleanFile) {
  ASSERT_EQ(Parse(kClean).at(0).config.key_dim, 128);
  for (const char* text : {
           R"({"Num_Hidden_Layers": "2", " NUM_ATTENTION_HEADS ": 8.0, "num_key_value_heads": 2,
               /* Edited. */ "hidden_size": 1024, "head_dim": null})",
           R"({"model_type": "LLaVA", "vision_config": {"num_attention_heads": 3}, "text_config": {
               "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2,
               "head_dim": 128}})",
           R"({"model_type": "qwen2", "sliding_window": 4096, "num_hidden_layers": 2,
               "time_step_limit": [0.0, Infinity],
               "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 1024})",
       }) {
    EXPECT_EQ(Parse(text), Parse(kClean)) << text;
  }
}

TEST(ModelShapeTest, ReadsAFolderWhoseFileWindowsSaved) {
  const std::filesystem::path folder = testing::TempDir() + "model" + std::to_string(getpid());
  std::filesystem::create_directory(folder);
  std::ofstream(folder / "config.json") << "\xEF\xBB\xBF\r\n" << kClean << "\r\n\r\n";
  EXPECT_EQ(LoadModel(folder).value().groups, Parse(kClean));
  std::filesystem::remove_all(folder);
}

TEST(ModelShapeTest, TheNameIsUtf8WhateverThePath) {
  EXPECT_EQ(ParseModelConfig(kClean, "caf\xE9/config.json").value().name, "café/config.json");
}

TEST(ModelShapeTest, AnErrorNamesItsCause) {
  const std::string start = R"({"num_hidden_layers": 2, "num_attention_heads": 8, )";
  const std::pair<std::string, const char*> files[] = {
      {"", "line 1"},
      {"[]", "one object"},
      {"{\n\"a\": 1;\n}", "line 2"},
      {R"({"a": 1})", "num_hidden_layers is missing"},
      {start + R"("hidden_size": "4.096"})", "hidden_size is \"4.096\""},
      {start + R"("head_dim": 64, "HEAD_DIM": 128})", "head_dim is given twice"},
      {start + R"("head_dim": 64, "num_key_value_heads": 3})", "num_key_value_heads, which is 3"},
      {start + R"("head_dim": [64]})", "must be a single value"},
      {start + R"("head_dim": 64, "layer_types": "full_attention"})", "must be a list"},
      {start + R"("head_dim": 64, "layer_types": ["indexed_attention"]})", "layer_types.0 is"},
      {start + R"("head_dim": 64, "layer_types": ["chunked_attention"]})", "no attention_chunk"},
      {start + R"("head_dim": 64, "layer_types": ["sliding_attention"]})", "no sliding_window"},
      {start + R"("head_dim": 64, "window": 5})", "window has no effect in a stated shape"},
      {start + R"("head_dim": 64, "keys_from": 1})", "layer 0 has keys_from 1"},
      {R"({"model_type": "zamba"})", "model_type is \"zamba\""},
      {R"({"model_type": "llava", "text_config": {"model_type": "mpt"}})", "is \"mpt\""},
      {R"({"model_type": "llava"})", "text_config is missing"},
      {R"({"model_type": "deepseek_v3", "index_topk": 2048})", "sparse attention"},
      {R"({"model_type": "falcon", "alibi": true})", "a bias by distance"},
      {R"({"model_type": "gemma3_text", "use_bidirectional_attention": true})", "bidirectional"},
      {R"({"model_type": "llama", "per_layer_config": {"1": {"head_dim": 8}}})", "1.head_dim does"},
      {"{\"a\": " + std::string(20, '['), "nested too deeply"},
  };
  for (const auto& [text, names] : files) {
    EXPECT_THAT(ParseModelConfig(text, "config.json").status().ToString(), HasSubstr(names));
  }
}

}  // namespace
}  // namespace quire
