// Reads request traces, as CSV or JSON Lines. docs/load.md lists the formats and their spellings.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/load/request.h"
#include "util/text_file.h"

namespace quire::load {

enum Field : uint8_t { kTime, kInput, kOutput, kHashIds, kFieldCount };

// Zero and empty leave a choice to the trace's format.
struct TraceOptions {
  std::array<std::string, kFieldCount> columns = {};  // The file's name for each Field.
  double time_unit = 0;                               // In seconds.
  int32_t block_tokens = 0;
  int64_t limit = 0;  // Only the first so many requests.
};

// Of a unit such as "ms". 0 for any other word.
double SecondsIn(std::string_view unit);

// The bytes of requests that a Trace holds back in order to sort them.
struct SortWindow {
  size_t in_order = 8 << 20;  // Until a row is earlier than the one before it.
  size_t out_of_order = 256 << 20;
};

class TraceRows;

// Gives a trace's requests in order of arrival, with the first at 0, in bounded memory. The
// content decides the format. An error names the line, but not the file.
class Trace {
 public:
  Trace(std::unique_ptr<TextStream> text, const TraceOptions& options, SortWindow window = {});
  ~Trace();

  // Nothing after the last, of which there is at least one. A row that comes too late for the
  // window is an error if it names a prefix. Otherwise its place changes no hit, and it comes next.
  absl::StatusOr<std::optional<Request>> Next();

  // Whether every row that is needed has been read.
  bool ended() const { return ended_; }

 private:
  absl::Status Hold(Request request);
  Request Release(std::multimap<double, Request>::iterator held);

  const std::unique_ptr<TraceRows> rows_;
  const int64_t limit_;
  const SortWindow window_;
  std::multimap<double, Request> held_;  // By arrival.
  size_t held_bytes_ = 0;
  bool in_order_ = true;
  bool ended_ = false;
  int64_t given_ = 0;
  double first_arrival_ = 0;
  double last_arrival_ = 0;  // Of those given.
};

// All of a Trace, wholly sorted. ResourceExhausted if that takes more than `max_bytes`.
absl::StatusOr<std::vector<Request>> ReadTrace(std::unique_ptr<TextStream> text,
                                               const TraceOptions& options = {},
                                               size_t max_bytes = 256 << 20);

}  // namespace quire::load
