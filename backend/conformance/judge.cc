#include "backend/conformance/judge.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>

#include "backend/conformance/harness.h"
#include "backend/conformance/key_ranges.h"
#include "backend/conformance/lists.h"
#include "backend/conformance/random.h"
#include "backend/numeric.h"
#include "backend/reference/exact_row.h"

namespace quire::conformance {
namespace {

constexpr int64_t kSampleWork = 24'000'000;  // Multiply-adds.
constexpr unsigned kMostThreads = 8;
constexpr size_t kLeastRows = 8;
constexpr size_t kLeastListRows = 20;
// Of a largest score, in proportion to 1 more than its magnitude.
constexpr double kMaxScoreTolerance = 0x1p-6;
constexpr float kLiteralTolerance = 0.008;  // Relative: two roundings of bf16.

struct Row {
  int sequence;
  int token;
  int head;

  friend auto operator<=>(const Row&, const Row&) = default;
};

unsigned Threads() { return std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads); }

bool IsNear(float got, float want) {
  return got == want ||
         (std::isfinite(want) &&
          std::abs(got - want) <= kLiteralTolerance * std::max(std::abs(want), 0.25F));
}

// Of the numbers that e4m3 stores as `stored`, the nearest to `want`.
double NearestSource(float stored, double want) {
  if (std::isnan(stored)) return stored;
  const uint8_t code = FloatToE4M3(std::abs(stored));
  const auto midpoint_above = [](int lower) {
    return (E4M3ToFloat(lower) + E4M3ToFloat(lower + 1)) / 2.0;
  };
  const double low = code == 0 ? -midpoint_above(0) : midpoint_above(code - 1);
  const double high = code == FloatToE4M3(kInfinity) ? kInfinity : midpoint_above(code);
  const double sign = stored < 0 ? -1 : 1;
  return sign * std::clamp(sign * want, low, high);
}

enum class Outcome : uint8_t { kNumbers, kNanOutput, kNanOutputAndLse, kUnspecified };

// The keys that a row attends to.
struct Attended {
  std::vector<const float*> keys;
  std::vector<const float*> values;
  std::vector<double> biases;
  std::deque<std::vector<float>> copies;  // Of rows whose scales are not the first cache's.

  const float* Rescaled(std::span<const float> row, float factor) {
    if (factor == 1) return row.data();
    std::vector<float>& copy = copies.emplace_back(row.begin(), row.end());
    for (float& number : copy) number *= factor;
    return copy.data();
  }
};

// Each check of a row returns what is wrong with it, or nothing.
class RowJudge {
 public:
  RowJudge(const Scenario& scenario, const Contents& contents, const Results& results)
      : scenario_(scenario), config_(scenario.config), contents_(contents), results_(results) {
    if (config_.selection.max_extra_entries > 0)
      extra_contents_.emplace(extra_.emplace(scenario.Extra()));
    for (int s = 0; s < scenario.size(); ++s) held_.push_back(scenario.HeldPositions(s));
    for (int s = 0; s < scenario.size(); ++s) {
      const bool has_tree = scenario.tree_mask && !scenario.sequences[s].refused;
      std::vector<uint64_t>& words = tree_words_.emplace_back();
      for (int token = 0; has_tree && token < scenario.sequences[s].q_len; ++token) {
        words.push_back(contents.TreeWord(s, token));
      }
    }
  }

  Outcome OutcomeOf(const Row& row) const {
    if (scenario_.sequences[row.sequence].refused) return Outcome::kNanOutputAndLse;
    const std::optional<StoredNan>& nan = scenario_.nan;
    if (!nan || nan->sequence != row.sequence || KvHead(row) != 0) return Outcome::kNumbers;
    if (Sees(row, nan->position)) {
      return nan->in_value ? Outcome::kNanOutput : Outcome::kNanOutputAndLse;
    }
    // A masked score is replaced, but a masked value may be multiplied by its weight of 0.
    return nan->in_value || config_.latent ? Outcome::kUnspecified : Outcome::kNumbers;
  }

  std::string CheckCheaply(const Row& row) const {
    const std::span<const float> output = Output(row);
    const std::optional<float> lse = Lse(row);
    const Outcome outcome = OutcomeOf(row);
    if (outcome == Outcome::kUnspecified) return "";
    if (outcome != Outcome::kNumbers) {
      const auto number = std::ranges::find_if(output, [](float x) { return !std::isnan(x); });
      if (number != output.end()) return absl::StrFormat("got %g, want NaN", *number);
      if (outcome == Outcome::kNanOutput || !lse || std::isnan(*lse)) return "";
      return absl::StrFormat("lse: got %g, want NaN", *lse);
    }
    if (!scenario_.literal) {
      const bool finite = std::ranges::all_of(output, [](float x) { return std::isfinite(x); });
      const bool has_nan = std::isnan(lse.value_or(0)) || std::isnan(MaxScore(row).value_or(0));
      return finite && !has_nan ? "" : "not finite";
    }
    const Expected want = scenario_.literal->expected(row.sequence, row.token, row.head);
    for (size_t d = 0; d < output.size(); ++d) {
      if (IsNear(output[d], want.output)) continue;
      return absl::StrFormat("element %d: got %g, want %g", d, output[d], want.output);
    }
    if (!lse || IsNear(*lse, want.lse)) return "";
    return absl::StrFormat("lse: got %g, want %g", *lse, want.lse);
  }

  std::string CheckAccuracy(const Row& row) const {
    const int kv_head = KvHead(row);
    Attended attended;
    if (scenario_.has_lists()) {
      AddListedKeys(scenario_, contents_, row, attended);
      if (extra_ && extra_contents_) AddListedKeys(*extra_, *extra_contents_, row, attended);
    } else {
      AddSeenKeys(row, attended);
    }
    const std::vector<float> query = contents_.Query(row.sequence, row.token, row.head);
    RowProblem problem = {.query = query,
                          .keys = attended.keys,
                          .values = attended.values,
                          .value_dim = config_.value_dim,
                          .scale = double{contents_.scale()} * contents_.KeyScale(kv_head),
                          .value_scale = contents_.ValueScale(kv_head),
                          .soft_cap = scenario_.soft_cap,
                          .biases = attended.biases};
    if (scenario_.sinks) problem.sink = contents_.Sink(row.head);
    const bool lse_apart = scenario_.lse && scenario_.sinks && scenario_.lists.lse_omits_sinks;
    std::string fault =
        Compare(problem, Unquantized(problem, Output(row)), lse_apart ? std::nullopt : Lse(row));
    if (fault.empty() && lse_apart) fault = CompareLseWithoutSink(problem, Lse(row).value_or(0));
    return fault.empty() ? CompareMaxScore(problem, MaxScore(row)) : fault;
  }

 private:
  // An e4m3 row is right if it is the rounding of some row that meets the accuracy rule.
  std::vector<float> Unquantized(const RowProblem& problem, std::span<const float> stored) const {
    std::vector<float> row(stored.begin(), stored.end());
    const double scale = scenario_.output_scale;
    if (scale == 0) return row;
    const RowResult exact = ExactRow(problem);
    for (size_t d = 0; d < row.size(); ++d) {
      row[d] = static_cast<float>(scale * NearestSource(row[d], exact.output[d] / scale));
    }
    return row;
  }

  void AddSeenKeys(const Row& row, Attended& attended) const {
    const double slope = contents_.Slope(row.sequence, row.head);
    const Bounds range =
        scenario_.has_ranges() ? SeenKeys(scenario_, row.sequence, row.token) : Bounds();
    for (const int position : held_[row.sequence]) {
      if (scenario_.has_ranges() ? !range.contains(position) : !Sees(row, position)) continue;
      attended.keys.push_back(contents_.Key(row.sequence, position, KvHead(row)).numbers.data());
      attended.values.push_back(
          contents_.Value(row.sequence, position, KvHead(row)).numbers.data());
      attended.biases.push_back(-slope * std::abs(Distance(row, position)));
    }
  }

  void AddListedKeys(const Scenario& scenario, const Contents& contents, const Row& row,
                     Attended& attended) const {
    const int kv_head = KvHead(row);
    const float key_factor = contents.KeyScale(kv_head) / contents_.KeyScale(kv_head);
    const float value_factor = contents.ValueScale(kv_head) / contents_.ValueScale(kv_head);
    for (const int position : KeyList(scenario, row.sequence, row.token, kv_head).Keys()) {
      attended.keys.push_back(
          attended.Rescaled(contents.Key(row.sequence, position, kv_head).numbers, key_factor));
      attended.values.push_back(
          attended.Rescaled(contents.Value(row.sequence, position, kv_head).numbers, value_factor));
    }
  }

  std::string CompareLseWithoutSink(RowProblem problem, float lse) const {
    problem.sink.reset();
    problem.value_dim = 1;  // Only the LSE is judged.
    const RowResult exact = ExactRow(problem);
    const auto output = static_cast<float>(exact.output[0]);
    const std::string fault = Compare(problem, {&output, 1}, lse);
    return fault.empty() ? fault : "without the sink, " + fault;
  }

  static std::string CompareMaxScore(const RowProblem& problem, std::optional<float> got) {
    if (!got) return "";
    const double want = LargestScore(problem);
    const bool near =
        std::isfinite(want) && std::abs(*got - want) <= kMaxScoreTolerance * (1 + std::abs(want));
    if (near || *got == want) return "";
    return absl::StrFormat("%d keys, max_scores: got %g, want %g", problem.keys.size(), *got, want);
  }

  int KvHead(const Row& row) const { return row.head / (config_.query_heads / config_.kv_heads); }

  int FirstDraft(const Row& row) const {
    return scenario_.sequences[row.sequence].kv_len - scenario_.sequences[row.sequence].q_len;
  }

  // How far a key lies behind the row's query, for the window and ALiBi.
  int Distance(const Row& row, int position) const {
    const auto place = [&](int draft) {
      if (!scenario_.tree_mask || draft <= 0) return draft;
      return std::popcount(tree_words_[row.sequence][draft] << (kMaxTreeTokens - draft));
    };
    return place(row.token) - place(position - FirstDraft(row));
  }

  // Without key ranges or a selection.
  bool Sees(const Row& row, int position) const {
    const int draft = position - FirstDraft(row);
    if (position < scenario_.sequences[row.sequence].kv_start) return false;
    if (config_.causal && draft > row.token) return false;
    const int distance = Distance(row, position);
    if (config_.window.left >= 0 && distance > config_.window.left) return false;
    if (config_.window.right >= 0 && -distance > config_.window.right) return false;
    return !scenario_.tree_mask || draft < 0 ||
           ((tree_words_[row.sequence][row.token] >> draft) & 1) != 0;
  }

  std::string Compare(const RowProblem& problem, std::span<const float> output,
                      std::optional<float> lse) const {
    const bool empty = problem.keys.empty() && !problem.sink;
    const RowVerdict verdict =
        JudgeRow(problem, config_.query_type, output, empty ? std::nullopt : lse);
    const double want_lse = empty ? scenario_.empty_lse : verdict.exact.lse;
    if (verdict.ok() && (!empty || !lse || *lse == want_lse)) return "";
    std::string text = absl::StrFormat("%d keys, ", problem.keys.size());
    for (size_t d = 0; d < output.size(); ++d) {
      if (std::abs(output[d] - verdict.exact.output[d]) <= verdict.tolerance) continue;
      absl::StrAppendFormat(&text, "element %d: got %g, want %g (row's error %.2g, allowed %.2g), ",
                            d, output[d], verdict.exact.output[d], verdict.error,
                            verdict.tolerance);
      break;
    }
    return text + (lse ? absl::StrFormat("lse: got %g, want %g", *lse, want_lse) : "no lse");
  }

  size_t Index(const Row& row) const {
    return (static_cast<size_t>(row.token) * config_.query_heads) + row.head;
  }

  std::span<const float> Output(const Row& row) const {
    return std::span(results_[row.sequence].output)
        .subspan(Index(row) * config_.value_dim, config_.value_dim);
  }

  std::optional<float> Lse(const Row& row) const {
    if (!scenario_.lse) return std::nullopt;
    return results_[row.sequence].lse[Index(row)];
  }

  std::optional<float> MaxScore(const Row& row) const {
    if (!scenario_.lists.max_scores) return std::nullopt;
    return results_[row.sequence].max_scores[Index(row)];
  }

  const Scenario& scenario_;
  const AttentionConfig& config_;
  const Contents& contents_;
  const Results& results_;
  std::optional<Scenario> extra_;
  std::optional<Contents> extra_contents_;
  std::vector<std::vector<int>> held_;
  std::vector<std::vector<uint64_t>> tree_words_;
};

std::vector<Row> AllRows(const Scenario& scenario) {
  std::vector<Row> rows;
  for (int s = 0; s < scenario.size(); ++s) {
    for (int token = 0; token < scenario.sequences[s].q_len; ++token) {
      for (int head = 0; head < scenario.config.query_heads; ++head) {
        rows.push_back({s, token, head});
      }
    }
  }
  return rows;
}

std::set<Row> SampleRows(const Scenario& scenario, const RowJudge& judge, std::vector<Row> rows) {
  const AttentionConfig& config = scenario.config;
  std::set<Row> sample;
  int64_t budget = kSampleWork;
  std::vector<int64_t> most_keys(scenario.size());
  for (int s = 0; s < scenario.size(); ++s) most_keys[s] = scenario.MostKeys(s);
  const auto add = [&](const Row& row) {
    if (judge.OutcomeOf(row) != Outcome::kNumbers || !sample.insert(row).second) return;
    budget -= (most_keys[row.sequence] + 8) * (config.key_dim + config.value_dim);
  };
  for (int s = 0; s < scenario.size(); ++s) {
    if (scenario.sequences[s].q_len == 0) continue;
    add({s, 0, s % config.query_heads});
    add({s, scenario.sequences[s].q_len - 1, config.query_heads - 1});
  }
  Random(scenario.seed).Shuffle(rows);
  const size_t least = scenario.has_lists() ? kLeastListRows : kLeastRows;
  for (size_t i = 0; i < rows.size() && (budget > 0 || i < least); ++i) add(rows[i]);
  return sample;
}

std::vector<std::string> CheckInParallel(const RowJudge& judge, const std::vector<Row>& rows) {
  std::vector<std::string> faults(rows.size());
  std::atomic<size_t> next = 0;
  std::vector<std::thread> threads(Threads());
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (size_t i = next++; i < rows.size(); i = next++) faults[i] = judge.CheckAccuracy(rows[i]);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return faults;
}

absl::Status Report(const Scenario& scenario, const Row& first, const Row& last, size_t wrong,
                    size_t checked, const std::string& fault) {
  const Sequence& sequence = scenario.sequences[first.sequence];
  return Failure(
      "%d of %d checked rows are wrong, up to (%d, %d, %d). First: sequence %d (%d:%d) token %d "
      "head %d, %s",
      wrong, checked, last.sequence, last.token, last.head, first.sequence, sequence.q_len,
      sequence.kv_len, first.token, first.head, fault);
}

}  // namespace

absl::Status Judge(const Scenario& scenario, const Contents& contents, const Results& results) {
  const RowJudge judge(scenario, contents, results);
  const std::vector<Row> all = AllRows(scenario);
  std::vector<Row> wrong;
  for (const Row& row : all) {
    if (!judge.CheckCheaply(row).empty()) wrong.push_back(row);
  }
  if (!wrong.empty()) {
    const Row& first = wrong.front();
    const bool says_enough = scenario.literal || judge.OutcomeOf(first) != Outcome::kNumbers;
    return Report(scenario, first, wrong.back(), wrong.size(), all.size(),
                  says_enough ? judge.CheckCheaply(first) : judge.CheckAccuracy(first));
  }

  const std::set<Row> sampled = SampleRows(scenario, judge, all);
  const std::vector<Row> sample(sampled.begin(), sampled.end());
  const std::vector<std::string> faults = CheckInParallel(judge, sample);
  for (size_t i = 0; i < sample.size(); ++i) {
    if (!faults[i].empty()) wrong.push_back(sample[i]);
  }
  if (wrong.empty()) return absl::OkStatus();
  return Report(scenario, wrong.front(), wrong.back(), wrong.size(), sample.size(),
                judge.CheckAccuracy(wrong.front()));
}

bool SameBits(const SequenceResult& a, const SequenceResult& b) {
  const auto same = [](const std::vector<float>& x, const std::vector<float>& y) {
    return x.size() == y.size() &&
           (x.empty() || std::memcmp(x.data(), y.data(), x.size() * sizeof(float)) == 0);
  };
  return same(a.output, b.output) && same(a.lse, b.lse) && same(a.max_scores, b.max_scores);
}

}  // namespace quire::conformance
