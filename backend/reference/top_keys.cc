#include "backend/reference/top_keys.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "backend/host_batch.h"
#include "backend/interruption.h"
#include "backend/kv_format.h"
#include "backend/numeric.h"

namespace quire {
namespace {

struct Candidate {
  int32_t position;
  float score;
};

bool RanksAbove(const Candidate& a, const Candidate& b) {
  return a.score > b.score || (std::isnan(b.score) && !std::isnan(a.score));
}

// In order of position. Incomplete after an interruption.
std::vector<Candidate> Score(const AttentionConfig& config, const HostSequence& sequence,
                             const TopKeysArgs& args, int64_t query, Interruption& interruption) {
  const size_t dim = config.key_dim;
  std::vector<std::vector<float>> heads(config.query_heads, std::vector<float>(dim));
  for (int32_t head = 0; head < config.query_heads; ++head) {
    LoadElements(DType::kFloat8E4M3,
                 static_cast<const std::byte*>(args.query.data) +
                     sequence.RowOffset(args.query, query, head),
                 heads[head]);
  }
  const KvRow format = FormatOf(config).key;
  const KeyRange keys = sequence.VisibleKeys(query);
  std::vector<float> key(dim);
  std::vector<Candidate> candidates;
  for (int64_t j = keys.begin; j < keys.end && !interruption.Poll(); ++j) {
    const TokenAddress address = sequence.Locate(args.cache, j);
    LoadElements(format.segments[0].type, address.key, key);
    double sum = 0;
    for (int32_t head = 0; head < config.query_heads; ++head) {
      const double dot = std::inner_product(key.begin(), key.end(), heads[head].begin(), 0.0);
      sum += args.weights.data[sequence.RowOffset(args.weights, query, head)] * std::max(dot, 0.0);
    }
    candidates.push_back(
        {static_cast<int32_t>(j), static_cast<float>(sum * format.scales.Load(address.scales, 0))});
  }
  return candidates;
}

}  // namespace

absl::Status ReferenceTopKeys(const AttentionConfig& config, const Batch& batch,
                              const TopKeysArgs& args) {
  const size_t k = config.selection.max_entries;
  Interruption interruption;
  for (int32_t s = 0; s < batch.num_sequences; ++s) {
    const HostSequence sequence(config, batch, s);
    for (int64_t query = 0; query < sequence.q_len(); ++query) {
      std::vector<Candidate> best = Score(config, sequence, args, query, interruption);
      if (interruption.happened()) return interruption.status();
      std::ranges::stable_sort(best, RanksAbove);
      best.resize(std::min(best.size(), k));
      std::ranges::sort(best, {}, &Candidate::position);
      int32_t* row = args.entries.data + sequence.RowOffset(args.entries, query, 0);
      for (size_t i = 0; i < k; ++i) row[i] = i < best.size() ? best[i].position : -1;
    }
  }
  return absl::OkStatus();
}

}  // namespace quire
