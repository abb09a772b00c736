#include "bench/load/cache_replay.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "bench/load/runner.h"
#include "kv_cache/cache_options.h"
#include "quire/paged_kv_cache.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

// Without a limit of its own, a cache's bookkeeping would grow until the host had no memory left.
constexpr int64_t kMostUnlimitedPages = 16'000'000;

}  // namespace

absl::StatusOr<CacheReplay> CacheReplay::Create(ModelShape model, CacheOptions cache) {
  cache.max_sequences = 1;
  QUIRE_RETURN_IF_ERROR(ValidateCacheOptions(cache));
  return CacheReplay(std::move(model), std::move(cache));
}

CacheReplay::CacheReplay(ModelShape model, CacheOptions cache)
    : model_(std::move(model)), limits_{.max_sequence_length = cache.max_sequence_length} {
  for (const LayerGroup& group : cache.groups) limits_.pages.push_back(group.num_pages);
  if (!unlimited()) summary_.cache_bytes = CacheBytes(model_, limits_.pages);
  summary_.host_cache_bytes = static_cast<int64_t>(cache.host_bytes);
  blocks_ = std::make_unique<BlockManager>(std::move(cache));
}

absl::Status CacheReplay::Append(SequenceId sequence, absl::Span<const TokenId> tokens) {
  size_t chunk = blocks_->options().max_step_tokens;
  while (!tokens.empty()) {
    const StepEntry entry = {sequence, tokens.subspan(0, chunk)};
    const absl::StatusOr<Reservation> reservation = blocks_->BeginStep({entry});
    if (reservation.ok()) {
      QUIRE_RETURN_IF_ERROR(blocks_->Commit(reservation->step, {}));
      tokens.remove_prefix(entry.tokens.size());
    } else if (chunk /= 2; chunk == 0) {  // A small windowed group takes only short chunks.
      return reservation.status();
    }
  }
  return absl::OkStatus();
}

absl::Status CacheReplay::Add(const Request& request) {
  ++summary_.total;
  last_arrival_ = request.arrival;
  summary_.has_prefixes |= request.shared_tokens > 0;
  if (const absl::Status fits = CheckFits(request, model_, limits_); !fits.ok()) {
    summary_.skipped.Add(fits);
    return absl::OkStatus();
  }
  int32_t stored = request.length();
  if (unlimited()) {
    // Pages of a request's own tokens are never found and push nothing out, so counting them will
    // do.
    const int32_t page_size = model_.groups[0].config.page_size;
    counted_pages_ += stored / page_size - request.shared_tokens / page_size;
    stored = request.shared_tokens;
  }
  tokens_.clear();
  request.AppendTokens(0, std::max(stored, request.input_tokens), tokens_);
  const absl::Span<const TokenId> all = tokens_;
  QUIRE_ASSIGN_OR_RETURN(const Admission admitted,
                         blocks_->Admit(all.first(request.input_tokens), {}));
  QUIRE_RETURN_IF_ERROR(
      Append(admitted.sequence, all.first(stored).subspan(admitted.cached_tokens)));
  QUIRE_RETURN_IF_ERROR(blocks_->Free(admitted.sequence));
  summary_.AddSuccess(request, admitted.cached_tokens);
  if (unlimited() && blocks_->Stats().pages.cached > kMostUnlimitedPages) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the first %d requests leave over %d pages that could be found again, which is the limit "
        "of a cache without a size; give --cache-size and --model, or a larger --page-size",
        summary_.total, kMostUnlimitedPages));
  }
  return absl::OkStatus();
}

Summary CacheReplay::Summarise() const {
  const CacheStats stats = blocks_->Stats();
  int64_t pages = 0;
  int64_t bytes = 0;
  for (size_t index = 0; index < stats.groups.size(); ++index) {
    const int64_t held = stats.groups[index].cached + counted_pages_;
    pages += held;
    bytes += held * static_cast<int64_t>(PageBytes(blocks_->options().groups[index]));
  }
  Summary summary = summary_;
  summary.peak_pages = pages;
  summary.host_cached_tokens = stats.host_tokens;
  if (last_arrival_ > 0)
    summary.offered_rate = static_cast<double>(summary.total - 1) / last_arrival_;
  if (unlimited()) summary.held_bytes = bytes;
  return summary;
}

}  // namespace quire::load
