#include <cmath>

#include "bench/load/trace.h"
#include "tests/fuzz/fuzzer.h"
#include "util/text_file.h"

using quire::Require;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto requests =
      quire::load::ReadTrace(quire::TextStream::Over({reinterpret_cast<const char*>(data), size}));
  if (!requests.ok()) return 0;
  Require(!requests->empty() && requests->front().arrival == 0, "a trace starts at time 0");
  double previous = 0;
  for (const quire::load::Request& request : *requests) {
    Require(std::isfinite(request.arrival) && request.arrival >= previous, "times are in order");
    Require(request.input_tokens >= 0 && request.output_tokens >= 0, "no count is negative");
    previous = request.arrival;
  }
  return 0;
}
