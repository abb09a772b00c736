// A scripted target on a clock that moves only when someone sleeps.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "bench/load/clock.h"
#include "bench/load/target.h"

namespace quire::load {

// For one client.
class FakeClock final : public Clock {
 public:
  double Now() const override { return now_; }
  void Sleep(double seconds) override;

 private:
  double now_ = 0;
};

// It caches nothing, and counts room in tokens.
class MockTarget final : public Target {
 public:
  struct Piece {
    uint64_t sequence = 0;
    int32_t begin = 0;
    int32_t count = 0;

    friend bool operator==(const Piece&, const Piece&) = default;
  };
  using Step = std::vector<Piece>;

  FakeClock clock;
  double step_seconds = 0;
  int64_t room = 1 << 30;
  TargetInfo limits = {.backend = "mock", .pages = {1 << 20}, .max_sequence_length = 1 << 20};
  std::function<absl::Status(uint64_t sequence)> on_admit;
  std::function<absl::Status(const Step&)> on_step;
  absl::Status health;

  std::vector<Step> steps;              // Those that were committed.
  std::map<uint64_t, int32_t> lengths;  // Of the live sequences.

  const StandInModel& model() const override;
  const TargetInfo& info() const override { return limits; }
  absl::StatusOr<std::unique_ptr<Connection>> Connect(int32_t step_tokens) override;
  absl::StatusOr<CacheTotals> Totals() override { return CacheTotals{}; }
};

}  // namespace quire::load
