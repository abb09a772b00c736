#include "backend/conformance/index_contents.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>

#include "absl/strings/str_format.h"
#include "backend/conformance/key_ranges.h"
#include "backend/conformance/random.h"
#include "backend/numeric.h"

namespace quire::conformance {
namespace {

constexpr size_t kDim = 128;
constexpr int kKeyRows = 509;
constexpr int kQueryRows = 127;
// Of the product of two rows' norms. It leaves room for matrix units whose FP8 sums have fewer
// bits.
constexpr double kRounding = 0x1p-14;

using Row = std::array<float, kDim>;

double Dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

struct Ranked {
  int64_t position;
  double score;
};

bool RanksAbove(const Ranked& a, const Ranked& b) {
  if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(b.score);
  return a.score > b.score || (!(a.score < b.score) && a.position < b.position);
}

}  // namespace

// Key 0 and query 0 are a unit vector, and query 1 is its opposite.
struct IndexContents::Bank {
  explicit Bank(bool integers) {
    Random random(integers ? 1 : 2);
    const auto draw = [&](int count) {
      std::vector<Row> rows(count);
      for (Row& row : rows) {
        for (float& x : row) {
          x = integers ? static_cast<float>(random.Between(-2, 2))
                       : RoundTo(DType::kFloat8E4M3, 30 * random.Normal());
        }
      }
      rows[0] = {1};
      return rows;
    };
    const std::vector<Row> key_rows = draw(kKeyRows);
    queries = draw(kQueryRows);
    queries[1] = {-1};
    for (const Row& key : key_rows) {
      for (const float x : key) keys.push_back(FloatToE4M3(x));
      key_norms.push_back(std::sqrt(Dot(key, key)));
    }
    for (const Row& query : queries) {
      query_norms.push_back(std::sqrt(Dot(query, query)));
      for (const Row& key : key_rows) rectified.push_back(std::max(Dot(query, key), 0.0));
    }
  }

  std::vector<Row> queries;
  std::vector<uint8_t> keys;
  std::vector<double> query_norms;
  std::vector<double> key_norms;
  std::vector<double> rectified;  // [query][key]
};

IndexContents::IndexContents(const Scenario& scenario)
    : scenario_(&scenario), keys_(scenario.size()) {
  if (scenario.index_scores == IndexScores::kRandom) {
    static const Bank* const kRandomBank = new Bank(/*integers=*/false);
    bank_ = kRandomBank;
  } else {
    static const Bank* const kIntegerBank = new Bank(/*integers=*/true);
    bank_ = kIntegerBank;
  }
  for (int s = 0; s < scenario.size(); ++s) {
    for (int position = 0; position < scenario.sequences[s].kv_len; ++position) {
      keys_[s].push_back(MakeKey(s, position));
    }
  }
}

// Otherwise a score is plus or minus its key's scale, or 0.
bool IndexContents::HasProducts() const {
  const IndexScores scores = scenario_->index_scores;
  return scores == IndexScores::kExact || scores == IndexScores::kNegative ||
         scores == IndexScores::kRandom;
}

IndexContents::StoredKey IndexContents::MakeKey(int sequence, int position) const {
  const uint64_t hash = Hash(scenario_->seed, scenario_->Identity(sequence), position);
  const auto below = [hash](int bound) { return static_cast<float>((hash >> 16) % bound); };
  const int row = static_cast<int>(hash % kKeyRows);
  const float sign = hash % 2 == 0 ? 1 : -1;
  switch (scenario_->index_scores) {
    case IndexScores::kExact:
    case IndexScores::kNegative:
      return {row, (8 + below(8)) / 64};  // Four bits, so that no product is rounded.
    case IndexScores::kRandom:
      return {row, (3000 + below(4001)) * 1e-6F};
    case IndexScores::kEqual:
      return {0, 0.3};
    case IndexScores::kZero:
      return {0, sign * below(3)};
    case IndexScores::kThreeLevels:
      return {0, below(100) == 0 ? 2 : below(2)};
    case IndexScores::kAscending:
      return {0, static_cast<float>(position + 1)};
    case IndexScores::kDescending:
      return {0, static_cast<float>((1 << 22) - position)};
    case IndexScores::kSawtooth:
      return {0, static_cast<float>(position % 1024)};
    case IndexScores::kClose:
      return {0, 1 + (below(3000) * 0x1p-23F)};
    case IndexScores::kFarApart:
      return {0, sign * std::ldexp(1 + (below(997) / 997), (row % 201) - 100)};
    case IndexScores::kNotFinite:
      break;
  }
  const std::array<float, 8> special = {NAN, -NAN, NAN, -kInfinity, -0.0F, 0, sign * below(50),
                                        -NAN};
  return {0, below(61) == 0 ? kInfinity : special[row % special.size()]};
}

std::span<const uint8_t> IndexContents::Key(int sequence, int position) const {
  return std::span(bank_->keys).subspan(keys_[sequence][position].row * kDim, kDim);
}

uint64_t IndexContents::HashOf(int sequence, int token, int head) const {
  const int prompt_token = scenario_->sequences[sequence].first_token + token;
  return Hash(scenario_->seed, scenario_->Identity(sequence), prompt_token, head);
}

int IndexContents::QueryRow(int sequence, int token, int head) const {
  if (HasProducts()) return static_cast<int>(HashOf(sequence, token, head) % kQueryRows);
  return scenario_->index_scores == IndexScores::kZero ? 1 : 0;
}

std::span<const float> IndexContents::Query(int sequence, int token, int head) const {
  return bank_->queries[QueryRow(sequence, token, head)];
}

float IndexContents::Weight(int sequence, int token, int head) const {
  const IndexScores scores = scenario_->index_scores;
  const uint64_t hash = HashOf(sequence, token, head) >> 16;
  if (scores == IndexScores::kRandom) return Random(hash).Normal() / 90;
  if (scores == IndexScores::kExact) return (static_cast<float>(hash % 13) - 4) / 4;
  if (scores == IndexScores::kNegative) return -static_cast<float>(hash % 9) / 4;
  // One head counts, and every fourth token ranks the keys the other way round.
  if (head != static_cast<int>(HashOf(sequence, token, -1) % scenario_->config.query_heads))
    return 0;
  const int turn = scenario_->Identity(sequence) + token;
  if (scores == IndexScores::kNotFinite && turn % 5 == 4) return NAN;
  return turn % 4 == 3 ? -1 : 1;
}

// The worst key that was chosen must rank above the best that was not, each with its benefit of
// any rounding.
std::string IndexContents::CheckRanks(int sequence, int token,
                                      std::span<const int32_t> chosen) const {
  std::vector<double> sums(HasProducts() ? kKeyRows : 1);
  double rounding = 0;
  for (int head = 0; head < scenario_->config.query_heads; ++head) {
    const double weight = Weight(sequence, token, head);
    const size_t query = QueryRow(sequence, token, head);
    const double* rectified = &bank_->rectified[query * kKeyRows];
    for (size_t row = 0; row < sums.size(); ++row) sums[row] += weight * rectified[row];
    rounding += kRounding * std::abs(weight) * bank_->query_norms[query];
  }
  const auto score = [&](int64_t position) {
    return keys_[sequence][position].scale * sums[keys_[sequence][position].row];
  };
  std::optional<Ranked> worst_in;
  std::optional<Ranked> best_out;
  const Bounds seen = SeenKeys(*scenario_, sequence, token);
  for (int64_t position = seen.first; position <= seen.last; ++position) {
    const StoredKey& key = keys_[sequence][position];
    const double doubt = scenario_->index_scores == IndexScores::kRandom
                             ? rounding * key.scale * bank_->key_norms[key.row]
                             : 0;
    if (!chosen.empty() && chosen.front() == position) {
      chosen = chosen.subspan(1);
      const Ranked ranked = {position, score(position) + doubt};
      if (!worst_in || RanksAbove(*worst_in, ranked)) worst_in = ranked;
    } else if (const Ranked ranked = {position, score(position) - doubt};
               !best_out || RanksAbove(ranked, *best_out)) {
      best_out = ranked;
    }
  }
  if (!worst_in || !best_out || RanksAbove(*worst_in, *best_out)) return "";
  return absl::StrFormat("got position %d (score %.9g), want position %d (score %.9g) before it",
                         worst_in->position, score(worst_in->position), best_out->position,
                         score(best_out->position));
}

std::string IndexContents::Check(int sequence, int token, std::span<const int32_t> entries) const {
  const Bounds seen =
      scenario_->sequences[sequence].refused ? Bounds() : SeenKeys(*scenario_, sequence, token);
  const size_t count = std::min<size_t>(seen.size(), entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    if (i >= count) {
      if (entries[i] == -1) continue;
      return absl::StrFormat("entry %d: got %d, want -1 after its %d keys", i, entries[i], count);
    }
    const Bounds allowed = {i == 0 ? seen.first : entries[i - 1] + int64_t{1}, seen.last};
    if (allowed.contains(entries[i])) continue;
    return absl::StrFormat(
        "entry %d of %d: got %d, want from %d to %d (it sees %d to %d, and entries ascend)", i,
        count, entries[i], allowed.first, allowed.last, seen.first, seen.last);
  }
  return count == 0 ? "" : CheckRanks(sequence, token, entries.first(count));
}

}  // namespace quire::conformance
