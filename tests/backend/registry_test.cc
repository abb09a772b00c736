// The registry, and the checks that it puts between a caller and every backend.

#include "quire/registry.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>

#include "tests/backend/status_matchers.h"
#include "tests/backend/valid_call.h"

namespace quire {
namespace {

using absl::StatusCode;

constexpr size_t kWorkspaceBytes = 64;

// What reached the fake backend.
struct Calls {
  int count = 0;
  BatchLimits limits;
  std::optional<float> scale;
  const void* foreign = nullptr;  // The one pointer that its device cannot access.
};

Calls& calls() {
  static Calls instance;
  return instance;
}

absl::Status Count() {
  ++calls().count;
  return absl::OkStatus();
}

// Poses as a GPU, and does nothing.
class FakeGpu final : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  bool CanAccess(const void* pointer) const override { return pointer != calls().foreign; }

  absl::StatusOr<size_t> FreeBytes() const override { return Unused(); }
  absl::StatusOr<Buffer> Allocate(size_t) override { return Unused(); }
  absl::StatusOr<Buffer> AllocatePinned(size_t) override { return Unused(); }
  absl::Status Copy(void*, const void*, size_t, Stream) override { return Unused(); }
  absl::Status Fill(void*, uint8_t, size_t, Stream) override { return Unused(); }
  absl::StatusOr<std::unique_ptr<OwnedStream>> CreateStream() override { return Unused(); }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override { return Unused(); }
  absl::Status Synchronize(Stream) override { return Unused(); }
  absl::Status Enqueue(std::function<void()>, Stream) override { return Unused(); }
  absl::StatusOr<std::unique_ptr<Graph>> Capture(std::function<absl::Status()>, Stream) override {
    return Unused();
  }

 private:
  static absl::Status Unused() { return absl::InternalError("the checks used the device"); }

  DeviceInfo info_ = {.kind = DeviceKind::kCuda, .index = 1, .name = "fake"};
};

class FakePlan final : public Plan {
 public:
  absl::Status Schedule(const Batch&, Stream) override { return Count(); }
  absl::Status Attend(const AttendArgs& args, Stream) override {
    calls().scale = args.scale;
    return Count();
  }
  std::string Describe() const override { return "fake"; }
};

class FakeBackend final : public AttentionBackend {
 public:
  std::string_view name() const override { return "fake"; }
  Device& device() const override { return *device_; }
  absl::Status Supports(const AttentionConfig& config) const override {
    return config.latent ? absl::UnimplementedError("no latent") : absl::OkStatus();
  }
  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig&, const BatchLimits&) const override {
    return kWorkspaceBytes;
  }
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig&, const BatchLimits& limits,
                                                Workspace, Stream) override {
    calls().limits = limits;
    return std::make_unique<FakePlan>();
  }
  absl::Status WriteKv(const WriteKvArgs&, Stream) override { return Count(); }
  absl::Status CopyPages(const CopyPagesArgs&, Stream) override { return Count(); }
  absl::Status Merge(const MergeArgs&, Stream) override { return Count(); }

 private:
  std::unique_ptr<Device> device_ = std::make_unique<FakeGpu>();
};

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateFake(const BackendOptions&) {
  return std::make_unique<FakeBackend>();
}

class RegistryTest : public testing::Test {
 protected:
  void SetUp() override {
    static const absl::Status registered = RegisterBackend("fake", CreateFake);
    ASSERT_EQ(registered, absl::OkStatus());
    calls() = {};
    backend_ = CreateBackend("fake").value();
  }

  absl::StatusOr<std::unique_ptr<Plan>> Prepare(size_t offset = 0, size_t bytes = kWorkspaceBytes) {
    return backend_->Prepare(call_.config, call_.limits, {&workspace_[offset], bytes}, {});
  }

  ValidCall call_;
  alignas(kWorkspaceAlignment) std::array<char, 2 * kWorkspaceBytes> workspace_ = {};
  std::unique_ptr<AttentionBackend> backend_;
};

TEST_F(RegistryTest, ListsNamesAndKeepsThemApart) {
  for (const char* name : {"cpu", "cuda", "fake", "reference"}) {
    EXPECT_EQ(std::ranges::count(BackendNames(), name), 1);
    EXPECT_TRUE(Fails(RegisterBackend(name, CreateFake), StatusCode::kAlreadyExists, name));
  }
  EXPECT_TRUE(Fails(RegisterBackend("auto", CreateFake), StatusCode::kAlreadyExists, "auto"));
  EXPECT_TRUE(Invalid(RegisterBackend("empty", nullptr), "factory"));
  EXPECT_TRUE(Fails(CreateBackend("gpu").status(), StatusCode::kNotFound, "cpu, cuda"));
}

TEST_F(RegistryTest, AutoSaysWhatItChose) {
  EXPECT_EQ(CreateBackend("auto").value()->name(), CreateBackend("cuda").ok() ? "cuda" : "cpu");
}

TEST_F(RegistryTest, NoOptionIsIgnored) {
  EXPECT_TRUE(Invalid(CreateBackend("cpu", {.force_sm80 = true}).status(), "force_sm80"));
  EXPECT_TRUE(Invalid(CreateBackend("cpu", {.threads = -1}).status(), "threads -1"));
  EXPECT_TRUE(
      Fails(CreateBackend("auto", {.device = 4096}).status(), StatusCode::kUnavailable, "CUDA"));
}

TEST_F(RegistryTest, AnswersForCudaWithoutADevice) {
  AttentionConfig config = {.query_heads = 8, .kv_heads = 2, .key_dim = 256, .value_dim = 256};
  EXPECT_EQ(BackendSupports("cuda", config), absl::OkStatus());
  config.key_dim = 264;
  EXPECT_TRUE(Fails(BackendSupports("cuda", config), StatusCode::kUnimplemented, "264"));
  EXPECT_TRUE(Fails(BackendSupports("cuda", call_.config), StatusCode::kUnimplemented, "fp32"));
  EXPECT_EQ(BackendSupports("cpu", call_.config), absl::OkStatus());
  EXPECT_TRUE(Fails(BackendSupports("fake", config), StatusCode::kNotFound, "built-in"));
}

TEST_F(RegistryTest, PrepareChecksTheWorkspaceAndTheConfig) {
  EXPECT_TRUE(Invalid(Prepare(0, 16).status(), "need 64"));
  EXPECT_TRUE(Invalid(Prepare(4).status(), "align"));
  calls().foreign = workspace_.data();
  EXPECT_TRUE(Invalid(Prepare().status(), "device 1 cannot access"));
  call_.config.latent = true;
  EXPECT_TRUE(Fails(Prepare().status(), StatusCode::kUnimplemented, "no latent"));
}

TEST_F(RegistryTest, ABackendSeesNoDegenerateLimitsAndAlwaysAScale) {
  const auto plan = Prepare().value();
  ASSERT_EQ(plan->Schedule(call_.batch, {}), absl::OkStatus());
  ASSERT_EQ(plan->Attend(call_.args, {}), absl::OkStatus());
  EXPECT_FLOAT_EQ(calls().scale.value_or(0), 0.35355339F);
  call_.limits = {.max_query_len = 9};
  ASSERT_TRUE(Prepare().ok());
  EXPECT_EQ(calls().limits, (BatchLimits{1, 1, 1, 1}));
}

TEST_F(RegistryTest, EmptyCallsSucceedWithoutReachingTheBackend) {
  const auto plan = Prepare().value();
  call_.write.num_tokens = call_.copy.count = call_.merge.num_tokens = 0;
  EXPECT_EQ(plan->Schedule({}, {}), absl::OkStatus());
  EXPECT_EQ(plan->Attend({}, {}), absl::OkStatus());
  EXPECT_EQ(backend_->WriteKv(call_.write, {}), absl::OkStatus());
  EXPECT_EQ(backend_->CopyPages(call_.copy, {}), absl::OkStatus());
  EXPECT_EQ(backend_->Merge(call_.merge, {}), absl::OkStatus());
  EXPECT_EQ(calls().count, 0);
}

TEST_F(RegistryTest, AFailedScheduleForgetsThePreviousBatch) {
  const auto plan = Prepare().value();
  EXPECT_TRUE(Fails(plan->Attend(call_.args, {}), StatusCode::kFailedPrecondition, "Schedule"));
  ASSERT_EQ(plan->Schedule(call_.batch, {}), absl::OkStatus());
  call_.batch.num_sequences = 3;
  EXPECT_TRUE(Invalid(plan->Schedule(call_.batch, {}), "num_sequences"));
  EXPECT_TRUE(Fails(plan->Attend(call_.args, {}), StatusCode::kFailedPrecondition, "Schedule"));
  EXPECT_EQ(calls().count, 1);
}

TEST_F(RegistryTest, ATensorOnAnotherDeviceIsNamed) {
  const auto plan = Prepare().value();
  ASSERT_EQ(plan->Schedule(call_.batch, {}), absl::OkStatus());
  calls().foreign = call_.pool.data();
  EXPECT_TRUE(Invalid(plan->Attend(call_.args, {}), "cache.keys"));
  calls().foreign = call_.input.data();
  EXPECT_TRUE(Invalid(plan->Attend(call_.args, {}), "query"));
  EXPECT_EQ(calls().count, 1);
}

}  // namespace
}  // namespace quire
