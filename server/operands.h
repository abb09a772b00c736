// The operands that both kinds of attention request have, from their messages to AttendArgs.

#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/types.h"
#include "quire/v1/attention.pb.h"
#include "server/transfer.h"

namespace quire {

absl::Status ValidateScores(const v1::ScoreOptions& scores, const AttentionConfig& config);

// ValidateScores, and the FP8 scales.
absl::Status ValidateLayer(const v1::ConfigureLayer& layer, const AttentionConfig& config);

// A request's fields. What they point to stays valid until the transfer has run.
struct OperandFields {
  int64_t query_tokens = 0;
  int64_t kv_tokens = 0;
  bool borrows_keys = false;  // Then `key` and `value` are absent.
  const v1::Tensor& query;
  const v1::Tensor& key;
  const v1::Tensor& value;
  const v1::ConfigureLayer& parameters;  // Valid. Its `layer` is not read.
  bool return_lse = false;
  const v1::RegionSlice* output = nullptr;
  const v1::RegionSlice* lse = nullptr;
};

class Operands {
 public:
  // Checks the tensors and adds them to `transfer`, which will put the results in `response`.
  static absl::StatusOr<Operands> Add(const AttentionConfig& config, const OperandFields& fields,
                                      Transfer& transfer, v1::AttendResponse& response);

  // For the transfer's work. K and V are in `append`, and of `cache` only the scales are set.
  AttendArgs Args(const Transfer& transfer) const;

 private:
  using OptionalPart = std::optional<Transfer::Part>;

  Operands(const AttentionConfig& config, const v1::ConfigureLayer& parameters)
      : config_(config), parameters_(parameters) {}

  absl::Status AddKeysAndValues(const OperandFields& fields, Transfer& transfer);

  const AttentionConfig& config_;
  const v1::ConfigureLayer& parameters_;
  OptionalPart query_, key_, value_, output_, lse_;
  OptionalPart sinks_, slopes_, key_scales_, value_scales_;
};

}  // namespace quire
