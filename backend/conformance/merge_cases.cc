// Merge, against its formula and against results worked out by hand.

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/random.h"
#include "backend/conformance/row_tensor.h"
#include "backend/numeric.h"
#include "quire/dtype.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

struct Part {
  std::vector<float> output;
  float lse = 0;
};

struct MergedRow {
  std::array<Part, 2> parts;
  Part want;
};

enum class Destination : uint8_t { kApart, kFirst, kSecond };

MergedRow RandomRow(const Scenario& scenario, Random& random) {
  const int dim = scenario.config.value_dim;
  const float level = random.Pick({0.0F, 0.0F, 300.0F, -300.0F});
  MergedRow row = {.want = {.output = std::vector<float>(dim), .lse = scenario.empty_lse}};
  double total = 0;
  for (Part& part : row.parts) {
    part = {std::vector<float>(dim, std::nanf("")), random.Pick({kInfinity, -kInfinity})};
    if (random.OneIn(5)) continue;
    part.lse = level + (3 * random.Normal());
    for (float& x : part.output) x = RoundTo(scenario.config.query_type, random.Normal());
    total += std::exp(double{part.lse} - level);
  }
  for (const Part& part : row.parts) {
    if (std::isinf(part.lse)) continue;
    const auto weight = static_cast<float>(std::exp(double{part.lse} - level) / total);
    for (int d = 0; d < dim; ++d) row.want.output[d] += weight * part.output[d];
    row.want.lse = static_cast<float>(level + std::log(total));
  }
  return row;
}

// The inputs are of order 1, so that the tolerance may be absolute.
absl::Status CompareRow(DType type, const Part& got, const Part& want, bool has_lse, int row) {
  const float tolerance = std::array{0x1p-9F, 0x1p-6F, 0x1p-13F}[static_cast<int>(type)];
  for (size_t d = 0; d < want.output.size(); ++d) {
    if (std::abs(got.output[d] - want.output[d]) <= tolerance) continue;
    return Failure("row %d, element %d: got %g, want %g", row, d, got.output[d], want.output[d]);
  }
  if (!has_lse || got.lse == want.lse || std::abs(got.lse - want.lse) < 2e-4) {
    return absl::OkStatus();
  }
  return Failure("row %d, lse: got %g, want %g", row, got.lse, want.lse);
}

// `scenario` gives the shape, as one sequence, and `rows` has each of its tokens' heads.
absl::Status CheckMerge(Harness& harness, const Scenario& scenario,
                        const std::vector<MergedRow>& rows, Destination destination) {
  const int heads = scenario.config.query_heads;
  const int dim = scenario.config.value_dim;
  const DType type = scenario.config.query_type;
  const TokenRows tokens(scenario);
  DeviceMemory memory(harness);
  // In the order of Destination.
  std::vector<RowTensor> outputs;
  std::vector<RowTensor> lses;
  std::array<OutputRows, 3> output_rows;
  std::array<Rows<float>, 3> lse_rows;
  for (int i = 0; i < 3; ++i) {
    const RowLayout layout = i == 1 ? RowLayout::kDense : scenario.row_layout;
    outputs.emplace_back(tokens, layout, type, heads, dim);
    lses.emplace_back(tokens, layout, DType::kFloat32, heads, 1);
    for (int r = 0; r < std::ssize(rows) && i > 0; ++r) {
      outputs[i].Store(0, r / heads, r % heads, rows[r].parts[i - 1].output);
      lses[i].Store(0, r / heads, r % heads, {&rows[r].parts[i - 1].lse, 1});
    }
    output_rows[i] = outputs[i].Upload<void>(memory);
    lse_rows[i] = lses[i].Upload<float>(memory);
  }
  const auto part = [&](int i) {
    return PartialAttention{
        {output_rows[i].data, output_rows[i].token_stride, output_rows[i].head_stride},
        {lse_rows[i].data, lse_rows[i].token_stride, lse_rows[i].head_stride}};
  };
  const int to = static_cast<int>(destination);
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  QUIRE_RETURN_IF_ERROR(harness.backend().Merge(
      {type, static_cast<int32_t>(tokens.count), heads, dim, part(1), part(2), output_rows[to],
       scenario.lse ? lse_rows[to] : Rows<float>{}, scenario.empty_lse},
      harness.stream()));

  outputs[to].Download(memory);
  lses[to].Download(memory);
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  Part got = {.output = std::vector<float>(dim)};
  for (int r = 0; r < std::ssize(rows); ++r) {
    outputs[to].Take(0, r / heads, r % heads, got.output);
    lses[to].Take(0, r / heads, r % heads, {&got.lse, 1});
    QUIRE_RETURN_IF_ERROR(CompareRow(type, got, rows[r].want, scenario.lse, r));
  }
  if (outputs[to].HoldsOnlyPoison() && lses[to].HoldsOnlyPoison()) return absl::OkStatus();
  return Failure("Merge wrote between the rows");
}

void AddRandomMerge(CaseList& list, std::string name, const Scenario& scenario,
                    Destination destination) {
  list.Add(std::move(name), scenario, [destination](Harness& harness, const Scenario& given) {
    Random random(given.seed);
    std::vector<MergedRow> rows(static_cast<size_t>(given.LongestQuery()) *
                                given.config.query_heads);
    for (MergedRow& row : rows) row = RandomRow(given, random);
    return CheckMerge(harness, given, rows, destination);
  });
}

absl::Status CheckLiteralMerges(Harness& harness, const Scenario& scenario) {
  const auto filled = [&](float output, float lse) {
    return Part{std::vector<float>(scenario.config.value_dim, output), lse};
  };
  const Part empty = filled(0, -kInfinity);
  const Part some = filled(3, 1.5);
  return CheckMerge(harness, scenario,
                    {{{empty, empty}, empty},
                     {{empty, some}, some},
                     {{some, empty}, some},
                     {{filled(0, std::log(6.0F)), filled(4, std::log(2.0F))}, filled(1, 2.0794)}},
                    Destination::kApart);
}

}  // namespace

void AddMergeCases(CaseList& list) {
  list.Add("MergeSmoke", {Gqa(1, 1, 64), {{4, 0}}}, CheckLiteralMerges);
  for (const DType type : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const int dim : {8, 72, 128, 256, 512}) {
      // The config must be one that every backend takes, or the case would be skipped.
      if (type == DType::kFloat32 && dim == 512) continue;
      Scenario s = {.config = dim == 512 ? Latent(5, type) : Gqa(5, 1, dim, type),
                    .sequences = {{37, 0}}};
      if (type == DType::kFloat32) s.config.kv_type = DType::kFloat16;
      const std::string name = absl::StrCat("Merge", DTypeName(type), "Dim", dim);
      AddRandomMerge(list, name, s, Destination::kApart);
      s.row_layout = dim == 128 ? RowLayout::kHeadMajor : RowLayout::kSliced;
      s.empty_lse = kInfinity;
      AddRandomMerge(list, name + "InPlace", s,
                     dim < 128 ? Destination::kFirst : Destination::kSecond);
    }
  }
  AddRandomMerge(list, "MergeWithoutLse",
                 {.config = Gqa(3, 1, 64), .sequences = {{9, 0}}, .lse = false},
                 Destination::kFirst);
  AddRandomMerge(list, "MergeMoreTokensThanAGridAxis", {Gqa(1, 1, 8), {{70'000, 0}}},
                 Destination::kApart);
}

}  // namespace quire::conformance
