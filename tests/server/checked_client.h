// Drives a session as a model would, and checks every row that comes back against float64.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/client_session.h"
#include "model/model_shape.h"

namespace quire {

using Tokens = std::vector<int32_t>;

// first, first + 1, and so on.
Tokens Count(int32_t count, int32_t first = 0);

// One step's tensors for one layer, as they travel.
struct LayerData {
  std::string query;
  std::string key;
  std::string value;

  LayerTensors Inline() const;
};

// A token's Q, K and V follow from the tokens up to it, as in a real model, so a page that is
// shared wrongly gives a wrong row. A wrong row is DataLoss.
class CheckedClient {
 public:
  using Batch = std::map<uint64_t, Tokens>;  // The tokens to append to each sequence.

  // Both outlive the client. Over an FP8 cache it uses `fp8_scale` times (1 + the KV head).
  CheckedClient(ClientSession& session, const ModelShape& model, float fp8_scale = 0.25F);

  // Supplies sinks and scales, where the model has them.
  absl::Status Configure();

  // Returns the number of cached tokens.
  absl::StatusOr<int32_t> Admit(uint64_t sequence, const Tokens& prompt,
                                const std::string& salt = {},
                                absl::Span<const v1::Content> content = {});
  // Admit, and a Step for the tokens that were not cached.
  absl::StatusOr<int32_t> Prefill(uint64_t sequence, const Tokens& prompt);
  absl::Status Fork(uint64_t parent, uint64_t child);
  absl::Status Truncate(uint64_t sequence, int32_t length);
  absl::Status Free(uint64_t sequence);

  // The sequence's export, which Import takes with the sequence's tokens.
  absl::StatusOr<std::string> Export(uint64_t sequence);
  absl::Status Import(uint64_t sequence, const std::string& bytes, Tokens tokens);

  // A step of three drafts, of which the last two are children of the first, and a commit of the
  // first and the last. The steps that follow show whether those two were kept.
  absl::Status Speculate(uint64_t sequence, const Tokens& drafts);

  // A whole step, pipelined. Each sequence keeps all of its tokens, or the first `keep`.
  absl::Status Step(const Batch& batch, int32_t keep = -1);

  // The parts of Step, for tests that send requests themselves.
  Ticket Begin(uint64_t step, const Batch& batch);
  LayerData Inputs(const Batch& batch, int32_t layer) const;
  // `lse` may be empty.
  absl::Status Check(const Batch& batch, int32_t layer, const std::string& output,
                     const std::string& lse = {}) const;

  const std::map<uint64_t, Tokens>& sequences() const { return sequences_; }
  // The outputs of the last Step, layer after layer.
  const std::string& outputs() const { return outputs_; }

 private:
  struct TokenRows;
  std::vector<TokenRows> RowsOf(uint64_t sequence, const Tokens& added, int32_t layer) const;
  float ScaleOf(const AttentionConfig& config, int32_t kv_head) const;

  ClientSession& session_;
  const ModelShape& model_;
  const float fp8_scale_;
  std::map<uint64_t, Tokens> sequences_;
  std::string outputs_;
  uint64_t last_step_ = 1000;  // Above those that tests choose.
};

}  // namespace quire
