// Between the protocol's messages and the backend's types, for both ends of a connection.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "model/model_shape.h"
#include "quire/types.h"
#include "quire/v1/attention.pb.h"

namespace quire {

v1::DataType ToProto(DType type);
v1::AttentionShape ToProto(const AttentionConfig& config);
v1::Model ToProto(const ModelShape& model);  // Leaves each group's `pages` unset.

// These check only what the message's types cannot say. `field` names the value in errors.
absl::StatusOr<DType> FromProto(v1::DataType type, const std::string& field);
absl::StatusOr<AttentionConfig> FromProto(
    const v1::AttentionShape& shape);  // kv_type = query_type.
absl::StatusOr<ModelShape> FromProto(const v1::Model& model);

void SetStatus(const absl::Status& status, v1::SessionResponse& response);
absl::Status StatusOf(const v1::SessionResponse& response);

}  // namespace quire
