#include "bench/load/cache_replay.h"

#include <utility>
#include <vector>

#include "bench/load/clock.h"
#include "bench/load/runner.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/cache_options.h"
#include "util/progress.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

absl::Status Append(BlockManager& blocks, SequenceId sequence, absl::Span<const TokenId> tokens) {
  size_t chunk = blocks.options().max_step_tokens;
  while (!tokens.empty()) {
    const StepEntry entry = {sequence, tokens.subspan(0, chunk)};
    const absl::StatusOr<Reservation> reservation = blocks.BeginStep({entry});
    if (reservation.ok()) {
      QUIRE_RETURN_IF_ERROR(blocks.Commit(reservation->step, {}));
      tokens.remove_prefix(entry.tokens.size());
    } else if (chunk /= 2; chunk == 0) {  // A small windowed group takes only short chunks.
      return reservation.status();
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Summary> ReplayCache(std::span<const Request> requests, const ModelShape& model,
                                    CacheOptions cache) {
  cache.max_sequences = 1;
  QUIRE_RETURN_IF_ERROR(ValidateCacheOptions(cache));
  TargetInfo limits = {.max_sequence_length = cache.max_sequence_length};
  for (const LayerGroup& group : cache.groups) limits.pages.push_back(group.num_pages);
  BlockManager blocks(std::move(cache));

  const Clock clock;
  const double start = clock.Now();
  ProgressBar progress("replay", std::ssize(requests));
  std::vector<Outcome> outcomes(requests.size());
  std::vector<TokenId> tokens;
  for (size_t index = 0; index < requests.size(); ++index) {
    const Request& request = requests[index];
    progress.Update(static_cast<int64_t>(index));
    if (absl::Status fits = CheckFits(request, model, limits); !fits.ok()) {
      outcomes[index] = {.fate = Fate::kSkipped, .reason = std::move(fits)};
      continue;
    }
    tokens.clear();
    request.AppendTokens(0, request.length(), tokens);
    const absl::Span<const TokenId> all = tokens;
    QUIRE_ASSIGN_OR_RETURN(const Admission admitted,
                           blocks.Admit(all.first(request.input_tokens), {}));
    QUIRE_RETURN_IF_ERROR(Append(blocks, admitted.sequence, all.subspan(admitted.cached_tokens)));
    QUIRE_RETURN_IF_ERROR(blocks.Free(admitted.sequence));
    outcomes[index] = {.fate = Fate::kSucceeded,
                       .finished = clock.Now() - start,
                       .cached_tokens = admitted.cached_tokens};
  }
  Summary summary = Summarise(requests, outcomes);
  const PageCounts pages = blocks.Stats().pages;
  summary.peak_pages = pages.total - pages.free;
  return summary;
}

}  // namespace quire::load
