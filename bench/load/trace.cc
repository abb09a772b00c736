#include "bench/load/trace.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_format.h"
#include "bench/load/trace_rows.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

size_t BytesOf(const Request& request) {
  constexpr size_t kNodeBytes = 48;
  return kNodeBytes + sizeof(request) + request.blocks.size() * sizeof(TokenId);
}

}  // namespace

Trace::Trace(std::unique_ptr<TextStream> text, const TraceOptions& options, SortWindow window)
    : rows_(std::make_unique<TraceRows>(std::move(text), options)),
      limit_(options.limit > 0 ? options.limit : INT64_MAX),
      window_(window) {}

Trace::~Trace() = default;

absl::Status Trace::Hold(Request request) {
  if (given_ > 0 && request.arrival < last_arrival_) {
    if (request.shared_tokens > 0) {
      return rows_->Blame(InvalidArgument(
          "its time is %g s before that of a request which has run; sort the trace by time",
          last_arrival_ - request.arrival));
    }
    request.arrival = last_arrival_;
    in_order_ = false;
  }
  if (!held_.empty() && request.arrival < held_.rbegin()->first) in_order_ = false;
  held_bytes_ += BytesOf(request);
  held_.emplace_hint(held_.end(), request.arrival, std::move(request));
  if (given_ + std::ssize(held_) > limit_) {
    Release(std::prev(held_.end()));
    // The rest of a file that has been in order so far is taken to be later still.
    ended_ = in_order_;
  }
  return absl::OkStatus();
}

Request Trace::Release(std::multimap<double, Request>::iterator held) {
  held_bytes_ -= BytesOf(held->second);
  return std::move(held_.extract(held).mapped());
}

absl::StatusOr<std::optional<Request>> Trace::Next() {
  while (!ended_ && held_bytes_ <= (in_order_ ? window_.in_order : window_.out_of_order)) {
    QUIRE_ASSIGN_OR_RETURN(std::optional<Request> request, rows_->Next());
    ended_ = !request;
    if (request) QUIRE_RETURN_IF_ERROR(Hold(*std::move(request)));
  }
  if (held_.empty()) {
    if (given_ == 0) return InvalidArgument("the trace has a header but no requests");
    return std::nullopt;
  }
  Request request = Release(held_.begin());
  if (given_ == 0) first_arrival_ = request.arrival;
  last_arrival_ = request.arrival;
  request.arrival -= first_arrival_;
  request.own_token = OwnToken(given_++);
  return request;
}

absl::StatusOr<std::vector<Request>> ReadTrace(std::unique_ptr<TextStream> text,
                                               const TraceOptions& options, size_t max_bytes) {
  Trace trace(std::move(text), options, {max_bytes, max_bytes});
  std::vector<Request> requests;
  while (true) {
    QUIRE_ASSIGN_OR_RETURN(std::optional<Request> request, trace.Next());
    if (!request) return requests;
    if (!trace.ended()) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "its requests take over %d MiB, which is the limit of a timed run; give --limit, or use "
          "--cache-only, which has none",
          max_bytes >> 20));
    }
    requests.push_back(*std::move(request));
  }
}

}  // namespace quire::load
