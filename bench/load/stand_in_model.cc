#include "bench/load/stand_in_model.h"

#include <random>
#include <utility>

#include "backend/numeric.h"

namespace quire::load {
namespace {

// Normal values, with every other stretch of them multiplied by `gain`.
std::vector<std::byte> DrawPeriod(DType type, uint32_t seed, float gain) {
  constexpr size_t kStretch = 4096;
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(StandInModel::kPeriod);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = normal(random) * (index / kStretch % 2 == 0 ? 1 : gain);
  }
  std::vector<std::byte> bytes(values.size() * SizeOf(type));
  StoreElements(type, values, bytes.data());
  return bytes;
}

// A fixed function, unlike absl::Hash: one run may find the pages that another wrote.
uint64_t Scramble(uint64_t value) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  for (int round = 0; round < 3; ++round) value = (value ^ value >> 32) * kGoldenRatio;
  return value >> 32;
}

}  // namespace

StandInModel::StandInModel(ModelShape shape)
    : shape_(std::move(shape)),
      layers_(shape_.AttentionLayers()),
      places_(shape_.num_layers()),
      // Some queries give flat scores, which weigh every page, and some peaked ones.
      query_period_(DrawPeriod(type(), 1, 3)),
      kv_period_(DrawPeriod(type(), 2, 1)) {
  for (int32_t group = 0; group < std::ssize(shape_.groups); ++group) {
    const std::vector<int32_t>& layers = shape_.groups[group].layers;
    for (int32_t index = 0; index < std::ssize(layers); ++index) {
      places_[layers[index]] = {.group = group, .variant = index % kVariants};
    }
  }
  for (const auto& [layer, owner] : shape_.borrowed_keys) places_[layer] = places_[owner];
}

int64_t StandInModel::RowStart(Place place, Role role, const Request& request,
                               int32_t position) const {
  const uint64_t tensor = (place.group * kVariants + place.variant) * 2 + static_cast<int>(role);
  const uint64_t block =
      static_cast<uint64_t>(request.TokenAt(position)) << 32 | position / kBlockTokens;
  const auto unit = static_cast<int64_t>(Scramble(block ^ tensor << 21) % (kPeriod / 8));
  return unit * 8 + position % kBlockTokens * KvElements(shape_.groups[place.group].config, role);
}

std::vector<float> StandInModel::Sinks(int32_t layer) const {
  const ModelGroup& group = GroupOf(layer);
  std::vector<float> sinks(group.has_sinks ? group.config.query_heads : 0);
  // From negligible to the weight of a thousand keys.
  for (size_t head = 0; head < sinks.size(); ++head) {
    sinks[head] = static_cast<float>((3 * head + layer + 4) % 8);
  }
  return sinks;
}

int64_t QueryElements(const AttentionConfig& config) {
  return int64_t{config.query_heads} * config.key_dim;
}

int64_t OutputElements(const AttentionConfig& config) {
  return int64_t{config.query_heads} * config.value_dim;
}

int64_t KvElements(const AttentionConfig& config, Role role) {
  if (role == Role::kKey) return int64_t{config.kv_heads} * config.key_dim;
  return config.latent ? 0 : int64_t{config.kv_heads} * config.value_dim;
}

}  // namespace quire::load
