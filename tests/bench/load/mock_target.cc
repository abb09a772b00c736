#include "tests/bench/load/mock_target.h"

#include <algorithm>

namespace quire::load {
namespace {

class MockConnection final : public Connection {
 public:
  explicit MockConnection(MockTarget& target) : target_(target) {}

  absl::StatusOr<int32_t> Admit(uint64_t sequence, absl::Span<const TokenId>,
                                std::string_view) override {
    if (target_.on_admit) {
      if (absl::Status status = target_.on_admit(sequence); !status.ok()) return status;
    }
    if (!target_.lengths.emplace(sequence, 0).second) return absl::AlreadyExistsError("admitted");
    return 0;
  }

  absl::Status BeginStep(absl::Span<const Chunk> chunks) override {
    int64_t needed = 0;
    for (const auto& [sequence, length] : target_.lengths) needed += length;
    for (const Chunk& chunk : chunks) {
      if (target_.lengths.at(chunk.sequence) != chunk.begin) return absl::InternalError("a gap");
      needed += chunk.count;
    }
    return needed <= target_.room ? absl::OkStatus() : absl::ResourceExhaustedError("no room");
  }

  absl::Status FinishStep(absl::Span<const Chunk> chunks, absl::Span<Sample>) override {
    MockTarget::Step step;
    for (const Chunk& chunk : chunks) step.push_back({chunk.sequence, chunk.begin, chunk.count});
    target_.clock.Sleep(target_.step_seconds);
    if (target_.on_step) {
      if (absl::Status status = target_.on_step(step); !status.ok()) return status;
    }
    for (const Chunk& chunk : chunks) target_.lengths[chunk.sequence] += chunk.count;
    target_.steps.push_back(step);
    return absl::OkStatus();
  }

  void Free(uint64_t sequence) override { target_.lengths.erase(sequence); }
  absl::Status Flush() override { return absl::OkStatus(); }
  absl::Status health() const override { return target_.health; }

 private:
  MockTarget& target_;
};

}  // namespace

void FakeClock::Sleep(double seconds) { now_ += std::max(seconds, 1e-9); }

const StandInModel& MockTarget::model() const {
  static const auto* const kModel = new StandInModel(*LoadModel("tiny"));
  return *kModel;
}

absl::StatusOr<std::unique_ptr<Connection>> MockTarget::Connect(int32_t) {
  return std::make_unique<MockConnection>(*this);
}

}  // namespace quire::load
