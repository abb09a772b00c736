#include "bench/load/synthetic.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace quire::load {

// The standard fixes mt19937_64's output but not its distributions', and a seed should mean the
// same workload under every standard library.

std::vector<Request> SyntheticRequests(const SyntheticOptions& options) {
  std::mt19937_64 random(options.seed);
  const auto draw = [&random](TokenRange range) {
    return range.least + static_cast<int32_t>(random() % (range.most - range.least + 1));
  };
  std::vector<Request> requests(options.requests);
  for (size_t index = 0; index < requests.size(); ++index) {
    Request& request = requests[index];
    request.input_tokens = draw(options.input);
    request.output_tokens = draw(options.output);
    request.shared_tokens = std::min(options.shared_prefix, request.input_tokens);
    request.blocks.assign((request.shared_tokens + kBlockTokens - 1) / kBlockTokens, BlockToken(0));
    request.own_token = OwnToken(index);
  }
  return requests;
}

void DrawArrivals(double rate, uint64_t seed, std::span<Request> requests) {
  if (requests.empty()) return;
  std::mt19937_64 random(~seed);
  double time = requests.front().arrival = 0;
  for (Request& request : requests.subspan(1)) {
    const double uniform = (static_cast<double>(random() >> 12) + 0.5) * 0x1p-52;
    request.arrival = time -= std::log(uniform);
  }
  // Left to chance, the rate of 100 requests would be off by a tenth.
  const double span = static_cast<double>(requests.size() - 1) / rate;
  for (Request& request : requests.subspan(1)) request.arrival *= span / time;
}

}  // namespace quire::load
