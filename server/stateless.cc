#include "server/stateless.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "proto/convert.h"
#include "quire/validation.h"
#include "server/operands.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Far above any model's, and low enough that no product of sizes overflows.
constexpr int32_t kMaxHeads = 1024;
constexpr int32_t kMaxDim = 1024;

using Lengths = google::protobuf::RepeatedField<int32_t>;

struct Extent {
  int64_t total = 0;
  int32_t longest = 0;
};

absl::StatusOr<AttentionConfig> ReadShape(const v1::AttendRequest& request) {
  if (!request.has_shape()) return InvalidArgument("shape is missing; give the heads and dims");
  QUIRE_ASSIGN_OR_RETURN(AttentionConfig config, FromProto(request.shape()));
  config.table_form = PageTableForm::kRagged;
  if (config.query_type == DType::kFloat8E4M3) {
    return InvalidArgument("shape.data_type is fp8, which only a cache holds; use a wider type");
  }
  if (const absl::Status status = ValidateConfig(config); !status.ok()) {
    return InvalidArgument("shape.%s", status.message());
  }
  if (config.query_heads > kMaxHeads) {
    return InvalidArgument("shape.query_heads is %d, but must be at most %d", config.query_heads,
                           kMaxHeads);
  }
  if (std::max(config.key_dim, config.value_dim) > kMaxDim) {
    return InvalidArgument("shape.key_dim is %d and value_dim %d, but each must be at most %d",
                           config.key_dim, config.value_dim, kMaxDim);
  }
  return config;
}

absl::StatusOr<Extent> Measure(const char* field, const Lengths& lengths,
                               const v1::Limits& limits) {
  if (lengths.empty() || lengths.size() > limits.max_sequences()) {
    return InvalidArgument("%s has %d entries; give one for each sequence, up to max_sequences, %d",
                           field, lengths.size(), limits.max_sequences());
  }
  Extent extent;
  for (int i = 0; i < lengths.size(); ++i) {
    if (lengths[i] < 0 || lengths[i] > limits.max_sequence_length()) {
      return InvalidArgument("%s[%d] is %d, but must be from 0 to max_sequence_length, %d", field,
                             i, lengths[i], limits.max_sequence_length());
    }
    extent.total += lengths[i];
    extent.longest = std::max(extent.longest, lengths[i]);
  }
  return extent;
}

std::vector<int32_t> Offsets(const Lengths& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

CacheTensor AsRagged(const InputRows& rows) {
  return {.data = const_cast<void*>(rows.data),
          .token_stride = rows.token_stride,
          .head_stride = rows.head_stride};
}

}  // namespace

absl::StatusOr<ByteBudget::Lease> AttendStateless(AttentionBackend& backend,
                                                  const DeviceAccess& access,
                                                  const v1::Limits& limits, const Call& call,
                                                  const v1::AttendRequest& request,
                                                  v1::AttendResponse& response) {
  QUIRE_ASSIGN_OR_RETURN(const AttentionConfig config, ReadShape(request));
  QUIRE_RETURN_IF_ERROR(backend.Supports(config));
  QUIRE_RETURN_IF_ERROR(ValidateScores(request.scores(), config));
  if (config.latent && !request.scores().has_scale()) {
    return InvalidArgument("scores.scale is missing, and a latent shape has no default; give it");
  }
  QUIRE_ASSIGN_OR_RETURN(const Extent queries,
                         Measure("query_lengths", request.query_lengths(), limits));
  QUIRE_ASSIGN_OR_RETURN(const Extent keys, Measure("kv_lengths", request.kv_lengths(), limits));
  const int32_t sequences = request.query_lengths_size();
  if (request.kv_lengths_size() != sequences) {
    return InvalidArgument("kv_lengths has %d entries, but query_lengths has %d; give as many",
                           request.kv_lengths_size(), sequences);
  }
  if (queries.total > limits.max_step_tokens()) {
    return InvalidArgument("query_lengths sum to %d, but max_step_tokens is %d; split the batch",
                           queries.total, limits.max_step_tokens());
  }

  v1::ConfigureLayer parameters;
  *parameters.mutable_scores() = request.scores();
  std::unique_ptr<Plan> plan;  // Outlives the transfer, and so the kernels.
  Transfer transfer(access, /*regions=*/nullptr);
  const OperandFields fields = {.query_tokens = queries.total,
                                .kv_tokens = keys.total,
                                .query = request.query(),
                                .key = request.key(),
                                .value = request.value(),
                                .parameters = parameters,
                                .return_lse = request.return_lse()};
  QUIRE_ASSIGN_OR_RETURN(const Operands operands,
                         Operands::Add(config, fields, transfer, response));

  // The tensors have the sizes that the lengths claim, so the sums fit in 32 bits.
  const std::vector<int32_t> query_offsets = Offsets(request.query_lengths());
  const std::vector<int32_t> key_offsets = Offsets(request.kv_lengths());
  const size_t offsets_bytes = query_offsets.size() * sizeof(int32_t);
  const Transfer::Part query_offsets_part = transfer.AddArray(query_offsets.data(), offsets_bytes);
  const Transfer::Part key_offsets_part = transfer.AddArray(key_offsets.data(), offsets_bytes);
  const BatchLimits batch_limits = {sequences, query_offsets.back(), queries.longest, keys.longest};
  QUIRE_ASSIGN_OR_RETURN(const size_t workspace_bytes,
                         backend.WorkspaceBytes(config, batch_limits));
  const Transfer::Part workspace = transfer.AddScratch(workspace_bytes);

  QUIRE_RETURN_IF_ERROR(transfer.Run(call, [&](Stream stream) {
    QUIRE_ASSIGN_OR_RETURN(
        plan, backend.Prepare(config, batch_limits, {transfer.Address(workspace), workspace_bytes},
                              stream));
    const auto indices = [&](Transfer::Part part) {
      return static_cast<const int32_t*>(transfer.Address(part));
    };
    QUIRE_RETURN_IF_ERROR(plan->Schedule({.num_sequences = sequences,
                                          .num_tokens = query_offsets.back(),
                                          .q_offsets = indices(query_offsets_part),
                                          .pages = {.offsets = indices(key_offsets_part)}},
                                         stream));
    AttendArgs args = operands.Args(transfer);
    args.cache = {AsRagged(args.append.keys), AsRagged(args.append.values), keys.total};
    args.append = {};
    return plan->Attend(args, stream);
  }));
  return transfer.Finish(call);
}

}  // namespace quire
