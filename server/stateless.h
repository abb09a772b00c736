// The Attend call: attention over the tensors of one request, with no cache.

#pragma once

#include "absl/status/statusor.h"
#include "quire/backend.h"
#include "quire/v1/attention.pb.h"
#include "server/call.h"
#include "server/transfer.h"

namespace quire {

// Keep the lease until `response` has been sent.
absl::StatusOr<ByteBudget::Lease> AttendStateless(AttentionBackend& backend,
                                                  const DeviceAccess& access,
                                                  const v1::Limits& limits, const Call& call,
                                                  const v1::AttendRequest& request,
                                                  v1::AttendResponse& response);

}  // namespace quire
