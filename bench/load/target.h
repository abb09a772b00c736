// What the load runs against: a server, or a cache in this process.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "bench/load/request.h"
#include "bench/load/stand_in_model.h"

namespace quire::load {

// Consecutive positions of one request.
struct Chunk {
  uint64_t sequence = 0;
  const Request* request = nullptr;
  int32_t begin = 0;
  int32_t count = 0;
  absl::Span<const TokenId> tokens = {};
};

// One head of one token's output, kept to be checked after the run.
struct Sample {
  const Request* request = nullptr;
  int32_t position = 0;
  int32_t layer = 0;
  int32_t head = 0;
  int32_t row = 0;  // In the step's tensors.
  // The connection fills these in.
  int64_t query_start = 0;  // In the model's query sequence.
  std::vector<float> output = {};
};

// One client's sequences. The calls mean what PagedKvCache's do. One thread at a time.
class Connection {
 public:
  virtual ~Connection() = default;

  // Returns the cached tokens.
  virtual absl::StatusOr<int32_t> Admit(uint64_t sequence, absl::Span<const TokenId> prompt,
                                        std::string_view salt) = 0;

  virtual absl::Status BeginStep(absl::Span<const Chunk> chunks) = 0;

  // Attends in every layer, waits for the results and commits, or else aborts. `chunks` are those
  // of BeginStep, and all of `samples` name one layer.
  virtual absl::Status FinishStep(absl::Span<const Chunk> chunks, absl::Span<Sample> samples) = 0;

  // Need not wait. A failure shows in Flush.
  virtual void Free(uint64_t sequence) = 0;

  // Waits until every earlier call has taken effect.
  virtual absl::Status Flush() = 0;

  // Not OK once no call can succeed any more.
  virtual absl::Status health() const = 0;
};

struct TargetInfo {
  std::string backend = {};
  std::string device = {};
  std::string commit = {};          // A server's. Empty for this process.
  std::vector<int32_t> pages = {};  // By layer group.
  uint64_t host_bytes = 0;
  int32_t max_sequence_length = 0;
  int32_t max_step_tokens = 0;  // The target's limit, or what its transport can carry if less.
  int64_t page_quota = 0;       // Of one connection. 0 is none.
};

// Since the cache was created.
struct CacheTotals {
  int64_t peak_pages = 0;   // The most that were in use at once.
  int64_t host_tokens = 0;  // Cached tokens that only the host tier made a hit.
};

class Target {
 public:
  virtual ~Target() = default;

  virtual const StandInModel& model() const = 0;
  virtual const TargetInfo& info() const = 0;

  // A connection for steps of up to `step_tokens`. It must not outlive the target.
  virtual absl::StatusOr<std::unique_ptr<Connection>> Connect(int32_t step_tokens) = 0;

  virtual absl::StatusOr<CacheTotals> Totals() = 0;
};

}  // namespace quire::load
