// Stands in for the rest of a model: it says what each token's query, key and value are.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "bench/load/request.h"
#include "model/model_shape.h"

namespace quire::load {

enum class Role : uint8_t { kKey, kValue };

// Every tensor is a window on one of two endless random sequences, so that a step's inputs cost a
// few copies and a checker can find any element again.
//
// A key or value depends only on its token, its position and its variant. It is therefore the same
// whichever request computed it, as a prefix cache requires. The layers of a group alternate
// between kVariants variants. Queries are never cached, and any window will do for them.
class StandInModel {
 public:
  // Elements before a sequence repeats: a prime number of 16-byte units.
  static constexpr int64_t kPeriod = 8 * 131071;
  static constexpr int kVariants = 2;
  // For an FP8 cache. They differ so that a swap shows, and dividing by them is exact.
  static constexpr float kKeyScale = 0.5F;
  static constexpr float kValueScale = 0.25F;

  struct Place {
    int32_t group = 0;
    int32_t variant = 0;
  };

  explicit StandInModel(ModelShape shape);

  const ModelShape& shape() const { return shape_; }
  DType type() const { return shape_.groups[0].config.query_type; }
  const std::vector<int32_t>& layers() const { return layers_; }  // Those that attend.
  Place PlaceOf(int32_t layer) const { return places_[layer]; }
  const ModelGroup& GroupOf(int32_t layer) const { return shape_.groups[places_[layer].group]; }

  // One period of each sequence, in type().
  std::span<const std::byte> query_period() const { return query_period_; }
  std::span<const std::byte> kv_period() const { return kv_period_; }

  // Where the [kv_heads, dim] row of `position` starts in the KV sequence. The rows of a
  // Request::RunLength follow one another, and end before kPeriod + kBlockTokens rows.
  int64_t RowStart(Place place, Role role, const Request& request, int32_t position) const;

  // One per query head, or none if the layer has no sinks.
  std::vector<float> Sinks(int32_t layer) const;

 private:
  ModelShape shape_;
  std::vector<int32_t> layers_;
  std::vector<Place> places_;  // By layer. One that borrows keys has their owner's.
  std::vector<std::byte> query_period_;
  std::vector<std::byte> kv_period_;
};

// Elements in one token's row of each tensor. A latent group has no values.
int64_t QueryElements(const AttentionConfig& config);
int64_t OutputElements(const AttentionConfig& config);
int64_t KvElements(const AttentionConfig& config, Role role);

}  // namespace quire::load
