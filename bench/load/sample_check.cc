#include "bench/load/sample_check.h"

#include <algorithm>

#include "backend/kv_format.h"
#include "backend/numeric.h"

namespace quire::load {
namespace {

constexpr int64_t kPeriod = StandInModel::kPeriod;

std::vector<float> Widen(DType type, std::span<const std::byte> period, int32_t extra) {
  std::vector<float> values(kPeriod + extra);
  LoadElements(type, period.data(), std::span(values).first(kPeriod));
  std::copy_n(values.begin(), extra, values.begin() + kPeriod);
  return values;
}

float ScaleOf(const AttentionConfig& config, Role role) {
  if (!FormatOf(config).takes_scales()) return 1;
  return role == Role::kKey ? StandInModel::kKeyScale : StandInModel::kValueScale;
}

}  // namespace

SampleChecker::SampleChecker(const StandInModel& model) : model_(model) {
  int32_t longest = 0;
  for (const ModelGroup& group : model.shape().groups) {
    longest = std::max({longest, group.config.key_dim, group.config.value_dim});
  }
  queries_ = Widen(model.type(), model.query_period(), longest);
  for (const ModelGroup& group : model.shape().groups) {
    auto& stored = stored_.emplace_back();
    for (const Role role : {Role::kKey, Role::kValue}) {
      std::vector<float>& values = stored[static_cast<int>(role)];
      values = Widen(model.type(), model.kv_period(), longest);
      const float scale = ScaleOf(group.config, role);
      for (float& value : values) value = RoundTo(group.config.kv_type, value / scale);
    }
  }
}

RowVerdict SampleChecker::Judge(const Sample& sample) const {
  const ModelGroup& group = model_.GroupOf(sample.layer);
  const AttentionConfig& config = group.config;
  const StandInModel::Place place = model_.PlaceOf(sample.layer);
  const int64_t kv_head = sample.head / (config.query_heads / config.kv_heads);
  int32_t first = config.window.left < 0 ? 0 : std::max(sample.position - config.window.left, 0);
  if (group.chunk > 0) first = sample.position - sample.position % group.chunk;
  const auto visible_rows = [&](Role role) {
    const float* stored = stored_[place.group][static_cast<int>(role)].data();
    const int32_t dim = role == Role::kKey ? config.key_dim : config.value_dim;
    std::vector<const float*> rows;
    for (int32_t position = first; position <= sample.position; ++position) {
      const int64_t start = model_.RowStart(place, role, *sample.request, position);
      rows.push_back(stored + (start + kv_head * dim) % kPeriod);
    }
    return rows;
  };
  const Role value_role = config.latent ? Role::kKey : Role::kValue;
  const std::vector<const float*> keys = visible_rows(Role::kKey);
  const std::vector<const float*> values = visible_rows(value_role);
  RowProblem problem = {
      .query = std::span(queries_).subspan(sample.query_start % kPeriod, config.key_dim),
      .keys = keys,
      .values = values,
      .value_dim = config.value_dim,
      .scale = double{group.scale} * ScaleOf(config, Role::kKey),
      .value_scale = ScaleOf(config, value_role),
      .soft_cap = group.soft_cap};
  if (group.has_sinks) problem.sink = model_.Sinks(sample.layer)[sample.head];
  return JudgeRow(problem, model_.type(), sample.output);
}

}  // namespace quire::load
