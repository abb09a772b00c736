#include "bench/harness/timing.h"

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "util/status_macros.h"

namespace quire {
namespace {

constexpr double kMaxRepeats = 16;

absl::StatusOr<double> TimeRound(Device& device, Graph& graph, Stream stream) {
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<Event> start, device.CreateEvent());
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<Event> stop, device.CreateEvent());
  // Nothing waits between the replays: the first hides the host's cost of launching the second.
  QUIRE_RETURN_IF_ERROR(graph.Launch(stream));
  QUIRE_RETURN_IF_ERROR(start->Record(stream));
  QUIRE_RETURN_IF_ERROR(graph.Launch(stream));
  QUIRE_RETURN_IF_ERROR(stop->Record(stream));
  QUIRE_RETURN_IF_ERROR(stop->Synchronize());
  return stop->MicrosecondsSince(*start);
}

}  // namespace

absl::StatusOr<double> TimeCalls(Device& device, Stream stream, int calls,
                                 const std::function<absl::Status(int)>& call,
                                 const TimingMethod& method) {
  const auto capture = [&](int count, bool with_calls) {
    return device.Capture(
        [&call, &method, calls, count, with_calls] {
          for (int i = 0; i < count; ++i) {
            if (method.spacer) QUIRE_RETURN_IF_ERROR(method.spacer(i));
            if (with_calls) QUIRE_RETURN_IF_ERROR(call(i % calls));
          }
          return absl::OkStatus();
        },
        stream);
  };
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<Graph> graph, capture(calls, true));
  QUIRE_ASSIGN_OR_RETURN(const double pass_us, TimeRound(device, *graph, stream));
  const int repeats = std::clamp(method.graph_us / std::max(pass_us, 1e-3), 1.0, kMaxRepeats);
  const int count = calls * repeats;
  if (repeats > 1) {
    QUIRE_ASSIGN_OR_RETURN(graph, capture(count, true));
  }
  std::unique_ptr<Graph> spacers;
  if (method.spacer) {
    QUIRE_ASSIGN_OR_RETURN(spacers, capture(count, false));
  }

  std::vector<double> rounds;
  for (int round = 0; round < method.rounds; ++round) {
    if (method.cancelled && method.cancelled()) return absl::CancelledError("cancelled");
    if (round > 0) std::this_thread::sleep_for(method.rest);
    QUIRE_ASSIGN_OR_RETURN(const double spacers_us,
                           spacers ? TimeRound(device, *spacers, stream) : 0.0);
    QUIRE_ASSIGN_OR_RETURN(const double us, TimeRound(device, *graph, stream));
    rounds.push_back((us - spacers_us) / count);
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

}  // namespace quire
