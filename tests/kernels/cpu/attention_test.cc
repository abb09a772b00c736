// What is particular to the `cpu` backend: each instruction set, each edge of its register blocks,
// and each way to share out the work. The conformance suite covers the options.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/checked_backend.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/numeric.h"
#include "backend/reference/exact_row.h"
#include "gtest/gtest.h"
#include "quire/dtype.h"
#include "quire/registry.h"
#include "tests/kernels/cpu/emulated_pair_units.h"
#include "tests/kernels/cpu/instruction_sets.h"

namespace quire::cpu {
namespace {

struct Tensor {
  Tensor(DType type, size_t count, float spread, std::mt19937& random)
      : bytes(count * SizeOf(type)), values(count) {
    std::uniform_real_distribution<float> uniform(-spread, spread);
    for (float& value : values) value = uniform(random);
    StoreElements(type, values, bytes.data());
    LoadElements(type, bytes.data(), values);
  }

  std::vector<std::byte> bytes;
  std::vector<float> values;
};

struct Shape {
  int heads = 4;
  int kv_heads = 1;
  int key_dim = 64;
  int value_dim = 64;
  bool latent = false;
  DType query_type = DType::kFloat32;
  DType kv_type = DType::kFloat32;
  int q_len = 1;
  int kv_len = 131;
  int window = -1;
  float soft_cap = 0;
  bool batch_invariant = false;
};

// One causal sequence over ragged keys, whose buffers end where the sequence does.
class Problem {
 public:
  explicit Problem(const Shape& shape, const Simd& simd = BestSimd())
      : shape_(shape),
        simd_(simd),
        query_(shape.query_type, size_t{1} * shape.q_len * shape.heads * shape.key_dim, 4, random_),
        keys_(shape.kv_type, size_t{1} * shape.kv_len * shape.kv_heads * shape.key_dim, 2, random_),
        values_(shape.kv_type, size_t{1} * shape.kv_len * shape.kv_heads * shape.value_dim, 2,
                random_) {}

  void Run(const BackendOptions& options) {
    const Shape& s = shape_;
    const AttentionConfig config = {.query_heads = s.heads,
                                    .kv_heads = s.kv_heads,
                                    .key_dim = s.key_dim,
                                    .value_dim = s.value_dim,
                                    .latent = s.latent,
                                    .query_type = s.query_type,
                                    .kv_type = s.kv_type,
                                    .table_form = PageTableForm::kRagged,
                                    .window = {.left = s.window},
                                    .batch_invariant = s.batch_invariant};
    const BatchLimits limits = {1, s.q_len, s.q_len, s.kv_len};
    const auto backend = WithValidation(CreateCpuBackendWith(simd_, options).value());
    std::vector<std::byte> workspace(backend->WorkspaceBytes(config, limits).value(),
                                     std::byte{0xFF});
    const auto plan =
        backend->Prepare(config, limits, {workspace.data(), workspace.size()}, {}).value();
    description_ = plan->Describe();

    const int32_t offsets[] = {0, s.kv_len};
    ASSERT_EQ(plan->Schedule(
                  {.num_sequences = 1, .num_tokens = s.q_len, .pages = {.offsets = offsets}}, {}),
              absl::OkStatus());
    lse_.assign(size_t{1} * s.q_len * s.heads, NAN);
    output_.assign(lse_.size() * s.value_dim, NAN);
    std::vector<std::byte> output(output_.size() * SizeOf(s.query_type), std::byte{0xFF});
    const auto cache_tensor = [&](Tensor& tensor, int64_t dim) {
      return CacheTensor{
          .data = tensor.bytes.data(), .token_stride = s.kv_heads * dim, .head_stride = dim};
    };
    const AttendArgs args = {
        .query = DenseRows<const void>(query_.bytes.data(), s.heads, s.key_dim),
        .cache = {.keys = cache_tensor(keys_, s.key_dim),
                  .values = s.latent ? CacheTensor() : cache_tensor(values_, s.value_dim),
                  .num_pages = s.kv_len},
        .output = DenseRows<void>(output.data(), s.heads, s.value_dim),
        .lse = DenseRows(lse_.data(), s.heads, 1),
        .scale = kScale,
        .soft_cap = s.soft_cap};
    ASSERT_EQ(plan->Attend(args, {}), absl::OkStatus());
    LoadElements(s.query_type, output.data(), output_);
  }

  void ExpectAccurate(const BackendOptions& options = {.threads = 2}) {
    ASSERT_NO_FATAL_FAILURE(Run(options));
    const Shape& s = shape_;
    for (size_t row = 0; row < lse_.size(); ++row) {
      const int position = static_cast<int>(row / s.heads) + s.kv_len - s.q_len;
      std::vector<const float*> keys;
      std::vector<const float*> values;
      for (int key = s.window < 0 ? 0 : std::max(position - s.window, 0); key <= position; ++key) {
        const size_t index = key * s.kv_heads + row % s.heads / (s.heads / s.kv_heads);
        keys.push_back(&keys_.values[index * s.key_dim]);
        values.push_back(s.latent ? keys.back() : &values_.values[index * s.value_dim]);
      }
      const RowVerdict verdict = JudgeRow(
          {.query = std::span(query_.values).subspan(row * s.key_dim, s.key_dim),
           .keys = keys,
           .values = values,
           .value_dim = s.value_dim,
           .scale = kScale,
           .soft_cap = s.soft_cap},
          s.query_type, std::span(output_).subspan(row * s.value_dim, s.value_dim), lse_[row]);
      ASSERT_TRUE(verdict.ok()) << "row " << row << " errs by " << verdict.error << " of "
                                << verdict.tolerance << "; LSE " << lse_[row] << " for "
                                << verdict.exact.lse;
    }
  }

  // Leaves the prompt's tokens `first` to `end - 1`, as a chunk.
  void CutTo(int first, int end) {
    const int64_t token_bytes = int64_t{shape_.heads} * shape_.key_dim * SizeOf(shape_.query_type);
    query_.bytes.erase(query_.bytes.begin(), query_.bytes.begin() + first * token_bytes);
    shape_.kv_len -= shape_.q_len - end;
    shape_.q_len = end - first;
  }

  // REQUIRES: the keys are fp32.
  void SpoilFirstKey() { StoreElements(DType::kFloat32, std::vector{NAN}, keys_.bytes.data()); }

  const std::vector<float>& output() const { return output_; }
  const std::string& description() const { return description_; }

 private:
  static constexpr float kScale = 0.1F;

  Shape shape_;
  Simd simd_;
  std::mt19937 random_;
  Tensor query_;
  Tensor keys_;
  Tensor values_;
  std::vector<float> output_;
  std::vector<float> lse_;
  std::string description_;
};

using CpuAttentionTest = InstructionSetTest;

TEST_P(CpuAttentionTest, EveryPairOfTypes) {
  for (const DType query : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const DType kv :
         {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3}) {
      SCOPED_TRACE(testing::Message() << DTypeName(query) << " over " << DTypeName(kv));
      for (const int q_len : {1, 5}) {
        Problem({.query_type = query, .kv_type = kv, .q_len = q_len}).ExpectAccurate();
      }
    }
  }
}

TEST_P(CpuAttentionTest, EveryNumberOfRowsUpToAPanel) {
  for (int rows = 1; rows <= kMaxPanelRows + 2; ++rows) {
    SCOPED_TRACE(rows);
    Problem(
        {.heads = 2, .kv_heads = 2, .key_dim = 16, .value_dim = 16, .q_len = rows, .kv_len = 70})
        .ExpectAccurate();
  }
}

TEST_P(CpuAttentionTest, HeadDimsThatLeaveARemainder) {
  for (const int dim : {8, 24, 80, 136}) {
    for (const int q_len : {1, 3}) {
      SCOPED_TRACE(testing::Message() << "dim " << dim << ", q_len " << q_len);
      Problem({.key_dim = dim, .value_dim = dim, .q_len = q_len}).ExpectAccurate();
      Problem({.key_dim = dim + 64, .value_dim = dim, .latent = true, .q_len = q_len})
          .ExpectAccurate();
    }
  }
}

TEST_P(CpuAttentionTest, WindowAndSoftCapAcrossBlocksOfRows) {
  for (const int q_len : {2, 200}) {
    Problem({.key_dim = 16,
             .value_dim = 32,
             .q_len = q_len,
             .kv_len = 190,
             .window = 70,
             .soft_cap = 2})
        .ExpectAccurate();
  }
}

TEST_P(CpuAttentionTest, SoftCapPassesNanOn) {
  for (const int q_len : {1, 5}) {
    Problem problem({.q_len = q_len, .soft_cap = 2});
    problem.SpoilFirstKey();
    problem.Run({.threads = 1});
    EXPECT_TRUE(std::ranges::all_of(problem.output(), [](float x) { return std::isnan(x); }));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuAttentionTest, testing::ValuesIn(InstructionSets()),
                         CpuAttentionTest::Name);

// Runs with the processor's own units, and with plain code in their place.
class PairUnitTest : public testing::TestWithParam<const PairUnit*> {
 public:
  static std::vector<const PairUnit*> Units() {
    std::vector<const PairUnit*> units = {&kEmulatedTiles, &kEmulatedVectors};
    for (const PairUnit* unit : PairUnits()) units.push_back(unit);
    return units;
  }

 protected:
  void SetUp() override {
    if (BestSimd().pair_prefill == nullptr) GTEST_SKIP() << "the pair body needs AVX-512";
  }

  static Problem InPairs(Shape shape) {
    Simd simd = BestSimd();
    simd.pair_unit = GetParam();
    shape.query_type = shape.kv_type = DType::kBFloat16;
    return Problem(shape, simd);
  }
};

TEST_P(PairUnitTest, TakesEveryNumberOfRowsUpToAPanel) {
  for (int rows = kDecodeRows + 1; rows <= kPairBlock + 2; ++rows) {
    SCOPED_TRACE(rows);
    Problem problem = InPairs(
        {.heads = 2, .kv_heads = 2, .key_dim = 32, .value_dim = 32, .q_len = rows, .kv_len = 70});
    problem.ExpectAccurate();
    EXPECT_NE(problem.description().find(GetParam()->name), std::string::npos);
  }
}

TEST_P(PairUnitTest, TakesHeadDimsThatLeaveARemainder) {
  for (const int dim : {8, 16, 24, 40, 72, 128}) {
    SCOPED_TRACE(dim);
    InPairs({.key_dim = dim, .value_dim = dim, .q_len = 9}).ExpectAccurate();
    InPairs({.key_dim = dim + 64, .value_dim = dim, .latent = true, .q_len = 3}).ExpectAccurate();
  }
}

TEST_P(PairUnitTest, TakesAWindowAndASoftCapAcrossBlocksOfRows) {
  InPairs(
      {.key_dim = 16, .value_dim = 48, .q_len = 120, .kv_len = 230, .window = 70, .soft_cap = 2})
      .ExpectAccurate();
}

TEST_P(PairUnitTest, GivesAChunkTheBitsOfTheWholePrompt) {
  const Shape shape = {.q_len = 90, .kv_len = 200, .window = 75, .batch_invariant = true};
  Problem whole = InPairs(shape);
  whole.Run({.threads = 1});
  for (const auto& [first, end] : {std::pair{0, 1}, {1, 4}, {17, 18}, {18, 61}, {89, 90}}) {
    Problem chunk = InPairs(shape);
    chunk.CutTo(first, end);
    chunk.Run({.threads = 3});
    const int64_t offset = int64_t{first} * shape.heads * shape.value_dim;
    EXPECT_TRUE(
        std::equal(chunk.output().begin(), chunk.output().end(), whole.output().begin() + offset))
        << "tokens " << first << " to " << end;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, PairUnitTest, testing::ValuesIn(PairUnitTest::Units()),
                         [](const auto& info) { return std::string(info.param->name); });

// The emulated runs read the instruction set from this test's output.
TEST(CpuBackendTest, DecodesWithTheInstructionSetOfThisProcessor) {
  Problem problem({.query_type = DType::kBFloat16, .kv_type = DType::kBFloat16, .kv_len = 17});
  problem.ExpectAccurate();
  std::cout << "plan: " << problem.description() << '\n';
}

TEST(CpuBackendTest, IsAccurateHoweverTheWorkIsShared) {
  for (const Shape& shape : {Shape{.heads = 22, .kv_heads = 11, .kv_len = 1500},
                             Shape{.heads = 64, .q_len = 2, .kv_len = 1100}}) {
    Problem problem(shape);
    for (const BackendOptions& options :
         {BackendOptions{.threads = 1}, {.threads = 7}, {.threads = 2, .kv_splits = 1000}}) {
      problem.ExpectAccurate(options);
    }
  }
}

TEST(CpuBackendTest, BatchInvariantBitsDoNotDependOnTheThreads) {
  for (const int q_len : {1, 150}) {
    Problem problem({.heads = 8,
                     .kv_heads = 2,
                     .q_len = q_len,
                     .kv_len = 3000,
                     .window = 2500,
                     .batch_invariant = true});
    problem.Run({.threads = 1});
    const std::vector<float> alone = problem.output();
    problem.Run({.threads = 7, .kv_splits = 3});
    EXPECT_TRUE(problem.output() == alone) << "q_len " << q_len;
  }
}

TEST(CpuBackendTest, RefusesWhatItHasNoRoomFor) {
  const absl::Status wide = BackendSupports(
      "cpu", {.query_heads = 1, .kv_heads = 1, .key_dim = kMaxDim + 8, .value_dim = 8});
  EXPECT_TRUE(absl::IsUnimplemented(wide)) << wide;
  EXPECT_TRUE(absl::IsInvalidArgument(CreateBackend("cpu", {.threads = 1000000}).status()));
}

}  // namespace
}  // namespace quire::cpu
