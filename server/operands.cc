#include "server/operands.h"

#include <cmath>

#include "backend/kv_format.h"
#include "quire/dtype.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using Floats = google::protobuf::RepeatedField<float>;

absl::Status ValidatePerHead(const char* field, const Floats& values, int32_t heads) {
  if (!values.empty() && values.size() != heads) {
    return InvalidArgument("%s has %d values; give none, or one for each of the %d query heads",
                           field, values.size(), heads);
  }
  for (int i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i])) {
      return InvalidArgument("%s[%d] is %g, but must be finite", field, i, values[i]);
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateScales(const char* field, const Floats& scales,
                            const AttentionConfig& config) {
  if (scales.empty()) return absl::OkStatus();
  if (!FormatOf(config).takes_scales()) {
    return InvalidArgument("%s is set, but the cache is %s; only an fp8 cache has scales", field,
                           DTypeName(config.kv_type));
  }
  if (scales.size() != 1 && scales.size() != config.kv_heads) {
    return InvalidArgument("%s has %d values; give one, or one for each of the %d KV heads", field,
                           scales.size(), config.kv_heads);
  }
  for (int i = 0; i < scales.size(); ++i) {
    if (!std::isnormal(scales[i]) || scales[i] < 0) {
      return InvalidArgument("%s[%d] is %g, but must be finite and positive", field, i, scales[i]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateScores(const v1::ScoreOptions& scores, const AttentionConfig& config) {
  if (scores.has_scale() && !(std::isfinite(scores.scale()) && scores.scale() > 0)) {
    return InvalidArgument("scores.scale is %g, but must be finite and positive", scores.scale());
  }
  if (!(std::isfinite(scores.soft_cap()) && scores.soft_cap() >= 0)) {
    return InvalidArgument("scores.soft_cap is %g, but must be finite and positive, or 0 for none",
                           scores.soft_cap());
  }
  QUIRE_RETURN_IF_ERROR(ValidatePerHead("scores.sinks", scores.sinks(), config.query_heads));
  return ValidatePerHead("scores.alibi_slopes", scores.alibi_slopes(), config.query_heads);
}

absl::Status ValidateLayer(const v1::ConfigureLayer& layer, const AttentionConfig& config) {
  QUIRE_RETURN_IF_ERROR(ValidateScores(layer.scores(), config));
  if (config.latent && !layer.value_scales().empty()) {
    return InvalidArgument("value_scales is set, but a latent layer has key_scales only");
  }
  QUIRE_RETURN_IF_ERROR(ValidateScales("key_scales", layer.key_scales(), config));
  return ValidateScales("value_scales", layer.value_scales(), config);
}

absl::StatusOr<Operands> Operands::Add(const AttentionConfig& config, const OperandFields& fields,
                                       Transfer& transfer, v1::AttendResponse& response) {
  const int64_t queries = fields.query_tokens;
  const DType type = config.query_type;
  Operands operands(config, fields.parameters);
  QUIRE_ASSIGN_OR_RETURN(operands.query_,
                         transfer.AddInput(fields.query, {"query", queries, config.query_heads,
                                                          config.key_dim, type}));
  QUIRE_RETURN_IF_ERROR(operands.AddKeysAndValues(fields, transfer));

  const bool as_values = !fields.query.values().empty();
  QUIRE_ASSIGN_OR_RETURN(
      operands.output_,
      transfer.AddOutput({"output", queries, config.query_heads, config.value_dim, type},
                         fields.output, *response.mutable_output(), as_values));
  if (fields.return_lse || fields.lse != nullptr) {
    QUIRE_ASSIGN_OR_RETURN(operands.lse_,
                           transfer.AddOutput({"lse", queries, config.query_heads}, fields.lse,
                                              *response.mutable_lse(), as_values));
  }

  // A few hundred bytes that travel with each call, so that a session owns no device memory.
  const auto add = [&](const Floats& values) -> OptionalPart {
    if (values.empty()) return std::nullopt;
    return transfer.AddArray(values.data(), values.size() * sizeof(float));
  };
  operands.sinks_ = add(fields.parameters.scores().sinks());
  operands.slopes_ = add(fields.parameters.scores().alibi_slopes());
  operands.key_scales_ = add(fields.parameters.key_scales());
  operands.value_scales_ = add(fields.parameters.value_scales());
  return operands;
}

absl::Status Operands::AddKeysAndValues(const OperandFields& fields, Transfer& transfer) {
  const bool has_value = fields.value.ByteSizeLong() > 0;
  if (fields.borrows_keys) {
    if (!has_value && fields.key.ByteSizeLong() == 0) return absl::OkStatus();
    return InvalidArgument("key or value is set, but this layer borrows another's; omit both");
  }
  const auto add = [&](const char* field, const v1::Tensor& tensor, int32_t dim) {
    return transfer.AddInput(tensor,
                             {field, fields.kv_tokens, config_.kv_heads, dim, config_.query_type});
  };
  QUIRE_ASSIGN_OR_RETURN(key_, add("key", fields.key, config_.key_dim));
  if (!config_.latent) {
    QUIRE_ASSIGN_OR_RETURN(value_, add("value", fields.value, config_.value_dim));
  } else if (has_value) {
    return InvalidArgument("value is set, but a latent value is the start of its key; omit it");
  }
  return absl::OkStatus();
}

AttendArgs Operands::Args(const Transfer& transfer) const {
  const auto address = [&](OptionalPart part) { return part ? transfer.Address(*part) : nullptr; };
  const auto floats = [&](OptionalPart part) { return static_cast<float*>(address(part)); };
  const auto input = [&](OptionalPart part, int32_t heads, int32_t dim) {
    return part ? DenseRows<const void>(address(part), heads, dim) : InputRows{};
  };
  const v1::ScoreOptions& scores = parameters_.scores();
  return {
      .query = input(query_, config_.query_heads, config_.key_dim),
      .cache = {.key_scales = {floats(key_scales_), parameters_.key_scales_size() > 1 ? 1 : 0},
                .value_scales = {floats(value_scales_),
                                 parameters_.value_scales_size() > 1 ? 1 : 0}},
      .output = DenseRows(address(output_), config_.query_heads, config_.value_dim),
      .lse = lse_ ? DenseRows(floats(lse_), config_.query_heads, 1) : Rows<float>{},
      .scale = scores.has_scale() ? std::optional(scores.scale()) : std::nullopt,
      .soft_cap = scores.soft_cap(),
      .sinks = floats(sinks_),
      .alibi_slopes = floats(slopes_),
      .append = {.keys = input(key_, config_.kv_heads, config_.key_dim),
                 .values = input(value_, config_.kv_heads, config_.value_dim)},
  };
}

}  // namespace quire
