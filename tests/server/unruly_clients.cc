#include "tests/server/unruly_clients.h"

#include <atomic>
#include <map>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "client/shared_memory.h"
#include "tests/server/fixture.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using std::chrono::milliseconds;

constexpr int kClients = 8;
constexpr int kTurns = 250;
constexpr milliseconds kStepTimeout(100);

struct Tally {
  std::atomic<int> checked_steps = 0;
  std::atomic<int> expired_calls = 0;
};

class UnrulyClient {
 public:
  UnrulyClient(const Connector& connector, const ModelShape& model, int seed, Tally& tally)
      : connector_(connector), model_(model), random_(seed), tally_(tally) {}

  void Run() {
    for (int turn = 0; turn < kTurns; ++turn) {
      const absl::Status status = TakeTurn();
      if (absl::IsDeadlineExceeded(status)) ++tally_.expired_calls;
      // Too few pages or places, a window given up, a step that timed out, or a cancellation.
      EXPECT_THAT(status.code(),
                  testing::AnyOf(Code::kOk, Code::kResourceExhausted, Code::kFailedPrecondition,
                                 Code::kNotFound, Code::kDeadlineExceeded, Code::kCancelled))
          << status;
      if (session_ != nullptr && !session_->stream_status().ok()) session_.reset();
    }
  }

 private:
  int32_t Below(size_t bound) { return static_cast<int32_t>(random_() % bound); }

  absl::Status TakeTurn() {
    const int32_t choice = Below(100);
    if (choice < 25) return connector_.attend(SmallAttendRequest(), milliseconds(1 + Below(4)));
    if (session_ == nullptr) {
      QUIRE_ASSIGN_OR_RETURN(session_, connector_.open_session());
      client_.emplace(*session_, model_);
      QUIRE_RETURN_IF_ERROR(client_->Configure());
    }
    const auto& sequences = client_->sequences();
    if (sequences.empty() || choice < 33) {
      return Counted(client_->Prefill(++last_name_, Count(1 + Below(14), Below(3))).status());
    }
    const auto [sequence, tokens] = *std::next(sequences.begin(), Below(sequences.size()));
    const CheckedClient::Batch batch = {{sequence, Count(1 + Below(3), Below(3))}};
    if (choice < 39) return Counted(client_->Speculate(sequence, Count(3, Below(3))));
    if (choice < 44) return Move(sequence, tokens);
    if (choice < 63) return Counted(client_->Step(batch, /*keep=*/Below(3) - 1));
    if (choice < 69) return client_->Fork(sequence, ++last_name_);
    if (choice < 75) return client_->Truncate(sequence, Below(tokens.size() + 1));
    if (choice < 87) return client_->Free(sequence);
    return Misbehave(batch);
  }

  absl::Status Counted(absl::Status status) {
    if (status.ok()) ++tally_.checked_steps;
    return status;
  }

  // Copies a sequence through an export, or leaves the export and an import half done and vanishes.
  absl::Status Move(uint64_t sequence, const Tokens& tokens) {
    QUIRE_ASSIGN_OR_RETURN(const std::string bytes, client_->Export(sequence));
    if (Below(3) > 0) return client_->Import(++last_name_, bytes, tokens);
    v1::SessionRequest request;
    request.mutable_begin_export()->set_sequence(sequence);
    session_->Send(request);
    request.mutable_begin_import();
    session_->Send(request);
    request.mutable_write_import()->set_data(bytes.substr(0, Below(bytes.size())));
    absl::Status status = session_->Wait(session_->Send(request)).status();
    session_.reset();
    return status;
  }

  // Leaves a step half done, with requests in flight, one of which writes to a region.
  absl::Status Misbehave(const CheckedClient::Batch& batch) {
    const LayerData data = client_->Inputs(batch, 0);
    QUIRE_ASSIGN_OR_RETURN(const Buffer memory, CreateSharedRegion(*session_, 1, 4096));
    LayerTensors tensors = data.Inline();
    tensors.output = Slice{1, 0, data.query.size()};
    client_->Begin(1, batch);
    for (int32_t left = Below(12); left > 0; --left) session_->Attend(1, 0, tensors);
    session_->UnregisterRegion(1);
    std::this_thread::sleep_for(std::chrono::microseconds(Below(2000)));

    const int32_t ending = Below(8);
    if (ending == 0) {
      std::this_thread::sleep_for(2 * kStepTimeout);
      session_->Abort(1);
      return session_->WaitAll();
    }
    absl::Status status;
    if (ending < 3) status = session_->Close();
    if (ending == 3) {
      const std::jthread canceller([this] { session_->Cancel(); });
      status = session_->WaitAll();
    }
    session_.reset();
    return status;
  }

  const Connector& connector_;
  const ModelShape& model_;
  std::mt19937 random_;
  Tally& tally_;
  std::unique_ptr<ClientSession> session_;
  std::optional<CheckedClient> client_;
  uint64_t last_name_ = 0;
};

}  // namespace

ServiceOptions CrowdedOptions() {
  ServiceOptions options = SmallOptions("tiny-hybrid", {.page_size = 4}, /*pages=*/32);
  options.limits = {.max_staging_bytes = 1 << 20,
                    .max_sessions = kClients - 1,
                    .max_queued_calls = kClients - 2,
                    .step_timeout = kStepTimeout};
  options.cache.host_bytes = 1 << 20;
  options.regions.shared_memory = true;
  return options;
}

absl::Status SlowKernel() {
  std::this_thread::sleep_for(std::chrono::microseconds(500));
  return absl::OkStatus();
}

void RunUnrulyClients(Service& service, const Connector& connector) {
  const ModelShape model = CrowdedOptions().model;
  Tally tally;
  std::vector<std::jthread> clients(kClients);
  for (int seed = 0; seed < kClients; ++seed) {
    clients[seed] = std::jthread([&, seed] { UnrulyClient(connector, model, seed, tally).Run(); });
  }
  clients.clear();

  EXPECT_GT(tally.checked_steps, 20);
  EXPECT_GT(tally.expired_calls, 0);
  EXPECT_TRUE(Eventually(
      [&] { return service.GetStats().sessions() + service.GetStats().queued_calls() == 0; }));
  const v1::GetStatsResponse stats = service.GetStats();
  EXPECT_EQ(stats.pages_in_use(), 0);
  EXPECT_EQ(stats.cached_pages() + stats.free_pages(), stats.total_pages());
  EXPECT_EQ(stats.sequences(), 0);
  EXPECT_GT(stats.cached_tokens(), 0);
  EXPECT_OK(service.fault());
}

}  // namespace quire
