// One client of a run: the scheduler of a continuous-batching inference engine.

#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "bench/load/request_pool.h"
#include "bench/load/stand_in_model.h"
#include "bench/load/target.h"

namespace quire::load {

struct EngineOptions {
  // Closed loop: this many requests are outstanding, and each is due when an earlier one ends.
  // With 0, each is due at its arrival, however far behind the target is.
  int32_t concurrency = 0;
  int32_t token_budget = 2048;  // Of one step.
  int32_t max_batch = 256;      // Sequences admitted at once.
  double step_overhead = 0;     // Seconds that the rest of the model adds to each step.
  // A request that finds no room while the run holds nothing fails once no client has advanced
  // for this long.
  double patience = 10;
  // Seconds. A longer wait in which no request is outstanding is cut to this.
  std::optional<double> longest_idle = {};
  bool check = false;
  std::string salt = {};
  const std::atomic<bool>* interrupted = nullptr;
};

// Each step gives every decoding sequence one token, and what is left of the budget to prompts in
// order of arrival. A request is admitted only when a step has budget for it, so it finds the
// prefixes of those before it. When pages run out, the newest sequence is freed and later
// recomputed, and nothing is admitted until a request ends.
class Engine {
 public:
  // The references outlive the engine.
  Engine(const StandInModel& model, Connection& connection, RequestPool& pool,
         EngineOptions options, uint64_t seed);

  // Serves requests until none is left, the connection is lost or the run is interrupted.
  void Run();

  int64_t steps() const { return steps_; }
  std::vector<Sample>& samples() { return samples_; }

 private:
  struct Sequence {
    size_t index = 0;      // In the pool, and its name on the connection.
    int32_t length = 0;    // Tokens that the target holds.
    int32_t furthest = 0;  // The greatest length that a step has reached.
    bool stepped = false;  // Since it was last admitted.
  };

  bool interrupted() const { return options_.interrupted != nullptr && *options_.interrupted; }
  // Tokens that exist: the prompt, and the output so far.
  int32_t KnownTokens(const Sequence& sequence) const;

  std::optional<Sequence> NextWaiting();
  bool AdmitNext();
  void FormBatch();
  void Step();
  void Advance();
  void MakeRoom(const absl::Status& refusal);
  // Puts a sequence that the target does not hold back in line, or gives up on it.
  void Defer(const Sequence& sequence, const absl::Status& refusal);
  void Free(const Sequence& sequence);
  void FailBatch(const absl::Status& status);
  void End(const Sequence& sequence, absl::Status status);
  void ChooseSamples();

  const StandInModel& model_;
  Connection& connection_;
  RequestPool& pool_;
  const EngineOptions options_;
  std::mt19937_64 random_;

  std::vector<Sequence> running_;  // Oldest first.
  std::deque<Sequence> waiting_;   // Taken from the pool, but without room.
  std::deque<double> free_slots_;  // Closed loop: when each idle slot became so.
  bool full_ = false;              // No admissions until a request ends.
  int32_t budget_;                 // Of the next step.

  std::vector<Chunk> chunks_;  // One for each of the first sequences of running_.
  std::vector<TokenId> tokens_;
  std::vector<Sample> samples_;
  int64_t steps_ = 0;
};

}  // namespace quire::load
