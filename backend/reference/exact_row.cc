#include "backend/reference/exact_row.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>

#include "backend/numeric.h"

namespace quire {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The spacing of fp16's subnormals, below which no relative bound holds.
constexpr double kFloat16Step = 0x1p-24;

// The relative error of one rounding. For fp32 it is 256 of them: nothing wider accumulates fp32's
// dot products and sums, so their own errors count.
double RoundingError(DType type) {
  if (type == DType::kFloat32) return 0x1p-16;
  return type == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
}

double Dot(std::span<const float> query, const float* key) {
  // Independent sums let the compiler vectorise without reordering any of them.
  std::array<double, 8> sums = {};
  size_t d = 0;
  for (; d + sums.size() <= query.size(); d += sums.size()) {
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += double{query[d + lane]} * key[d + lane];
    }
  }
  double total = 0;
  for (; d < query.size(); ++d) total += double{query[d]} * key[d];
  for (const double sum : sums) total += sum;
  return total;
}

std::vector<double> Scores(const RowProblem& problem) {
  std::vector<double> scores(problem.keys.size());
  for (size_t j = 0; j < scores.size(); ++j) {
    double score = problem.scale * Dot(problem.query, problem.keys[j]);
    if (problem.soft_cap > 0) score = problem.soft_cap * std::tanh(score / problem.soft_cap);
    scores[j] = problem.biases.empty() ? score : score + problem.biases[j];
  }
  return scores;
}

// Turns scores into weights and returns the LSE.
double Softmax(std::vector<double>& scores, std::optional<double> sink) {
  double largest = sink.value_or(-kInfinity);
  for (const double score : scores) largest = std::max(largest, score);
  if (scores.empty()) return largest;
  double sum = sink ? std::exp(*sink - largest) : 0;
  for (double& score : scores) {
    score = std::exp(score - largest);
    sum += score;
  }
  for (double& score : scores) score /= sum;
  return largest + std::log(sum);
}

std::vector<double> WeightedSum(const RowProblem& problem, std::span<const double> weights) {
  std::vector<double> output(problem.value_dim);
  for (size_t j = 0; j < weights.size(); ++j) {
    const double weight = weights[j] * problem.value_scale;
    const float* value = problem.values[j];
    for (size_t d = 0; d < output.size(); ++d) output[d] += weight * value[d];
  }
  return output;
}

void RoundAll(DType type, std::vector<double>& values) {
  for (double& value : values) value = RoundTo(type, static_cast<float>(value));
}

RowResult PlainRow(const RowProblem& problem, DType type) {
  std::vector<double> weights = Scores(problem);
  RoundAll(type, weights);
  const double lse = Softmax(weights, problem.sink);
  RoundAll(type, weights);
  RowResult result = {.output = WeightedSum(problem, weights), .lse = lse};
  RoundAll(type, result.output);
  return result;
}

// The largest root sum of squares of an element's terms. Rounding the weights errs in proportion
// to it, even where the terms cancel.
double TermMagnitude(const RowProblem& problem) {
  std::vector<double> weights = Scores(problem);
  Softmax(weights, problem.sink);
  std::vector<double> squares(problem.value_dim);
  for (size_t j = 0; j < weights.size(); ++j) {
    for (size_t d = 0; d < squares.size(); ++d) {
      const double term = weights[j] * problem.value_scale * problem.values[j][d];
      squares[d] += term * term;
    }
  }
  return std::sqrt(*std::ranges::max_element(squares));
}

double Distance(double got, double exact) {
  if (got == exact) return 0;
  return std::isfinite(got - exact) ? std::abs(got - exact) : kInfinity;
}

template <typename Range>
double LargestDistance(const Range& got, std::span<const double> exact) {
  double largest = 0;
  for (size_t d = 0; d < exact.size(); ++d) largest = std::max(largest, Distance(got[d], exact[d]));
  return largest;
}

// Plain attention overflows on scores beyond its type's range, and then earns no allowance.
double Allowance(double plain_error) { return std::isfinite(plain_error) ? 2 * plain_error : 0; }

}  // namespace

RowResult ExactRow(const RowProblem& problem) {
  std::vector<double> weights = Scores(problem);
  const double lse = Softmax(weights, problem.sink);
  return {.output = WeightedSum(problem, weights), .lse = lse};
}

double LargestScore(const RowProblem& problem) {
  return problem.keys.empty() ? -kInfinity : std::ranges::max(Scores(problem));
}

RowVerdict JudgeRow(const RowProblem& problem, DType output_type, std::span<const float> output,
                    std::optional<float> lse) {
  RowVerdict verdict = {.exact = ExactRow(problem)};
  const RowResult& exact = verdict.exact;
  const double rounding = RoundingError(output_type);

  verdict.error = LargestDistance(output, exact.output);
  for (const double element : exact.output) {
    verdict.tolerance = std::max(verdict.tolerance, 2 * rounding * std::abs(element));
  }
  if (!problem.keys.empty()) verdict.tolerance += kFloat16Step;
  const double lse_error = lse ? Distance(*lse, exact.lse) : 0;
  double lse_tolerance = std::isfinite(exact.lse)
                             ? rounding + (RoundingError(DType::kFloat32) * std::abs(exact.lse) / 4)
                             : 0;

  // Most rows are within the floor, and the rest of the rule costs twice as much again.
  if (!problem.keys.empty() && (verdict.error > verdict.tolerance || lse_error > lse_tolerance)) {
    const RowResult plain = PlainRow(problem, output_type);
    verdict.tolerance += Allowance(LargestDistance(plain.output, exact.output)) +
                         (2 * rounding * TermMagnitude(problem));
    lse_tolerance += Allowance(Distance(plain.lse, exact.lse));
  }
  verdict.output_ok = verdict.error <= verdict.tolerance;
  verdict.lse_ok = lse_error <= lse_tolerance;
  return verdict;
}

}  // namespace quire
