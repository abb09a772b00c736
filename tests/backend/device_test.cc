// The contract of Device, on the host and on a GPU.

#include "quire/device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "tests/backend/status_matchers.h"

namespace quire {
namespace {

constexpr int kWords = 64;
constexpr size_t kBytes = kWords * sizeof(int32_t);

class DeviceTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    auto opened = on_gpu() ? OpenCudaDevice(0) : OpenHostDevice();
    if (!opened.ok()) GTEST_SKIP() << "needs a GPU: " << opened.status().message();
    device_ = *std::move(opened);
    owned_stream_ = device_->CreateStream().value();
    stream_ = owned_stream_->get();
    memory_ = device_->Allocate(kBytes).value();
  }

  static bool on_gpu() { return GetParam() == DeviceKind::kCuda; }

  std::vector<int32_t> Read() {
    std::vector<int32_t> words(kWords);
    EXPECT_EQ(device_->Copy(words.data(), memory_.get(), kBytes, stream_), absl::OkStatus());
    EXPECT_EQ(device_->Synchronize(stream_), absl::OkStatus());
    return words;
  }

  std::unique_ptr<Device> device_;
  std::unique_ptr<OwnedStream> owned_stream_;
  Stream stream_;
  Buffer memory_;
};

TEST_P(DeviceTest, DescribesItself) {
  const DeviceInfo& info = device_->info();
  EXPECT_EQ(info.kind, GetParam());
  EXPECT_FALSE(info.name.empty());
  EXPECT_GT(info.processors, 0);
  EXPECT_EQ(info.shared_bytes_per_block > 0, on_gpu());
  EXPECT_GT(device_->FreeBytes().value(), 0U);
  EXPECT_LE(device_->FreeBytes().value(), info.memory_bytes);
}

TEST_P(DeviceTest, KnowsWhichMemoryItCanUse) {
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory_.get()) % 256, 0U);
  EXPECT_TRUE(device_->CanAccess(memory_.get() + 8));
  EXPECT_TRUE(device_->CanAccess(device_->AllocatePinned(8).value().get()));
  EXPECT_TRUE(device_->CanAccess(device_->Allocate(0).value().get()));
  EXPECT_FALSE(device_->CanAccess(nullptr));
  EXPECT_EQ(device_->CanAccess(this), !on_gpu());
}

TEST_P(DeviceTest, CarriesOnAfterRunningOutOfMemory) {
  const size_t too_much = 2 * device_->info().memory_bytes;
  EXPECT_TRUE(Fails(device_->Allocate(too_much).status(), absl::StatusCode::kResourceExhausted,
                    std::to_string(too_much)));
  ASSERT_EQ(device_->Fill(memory_.get(), 1, kBytes, stream_), absl::OkStatus());
  EXPECT_EQ(Read(), std::vector<int32_t>(kWords, 0x01010101));
}

TEST_P(DeviceTest, CopiesManyPiecesInBothDirections) {
  const Buffer pinned = device_->AllocatePinned(4 * sizeof(int32_t)).value();
  auto* host = reinterpret_cast<int32_t*>(pinned.get());
  auto* words = reinterpret_cast<int32_t*>(memory_.get());
  std::ranges::copy(std::array{1, 2, 3, 0}, host);
  ASSERT_EQ(device_->Fill(words, 0, kBytes, stream_), absl::OkStatus());
  const std::vector<Device::Transfer> in = {
      {words + 9, host, 8}, {words, host, 0}, {words + 1, host + 2, 4}};
  const std::vector<Device::Transfer> out = {{host + 3, words + 10, 4}};
  for (const auto& transfers : {in, {}, out}) {
    ASSERT_EQ(device_->CopyMany(transfers, stream_), absl::OkStatus());
  }
  std::vector<int32_t> expected(kWords);
  expected[1] = 3;
  expected[9] = 1;
  expected[10] = 2;
  EXPECT_EQ(Read(), expected);
  EXPECT_EQ(host[3], 2);
}

TEST_P(DeviceTest, ScattersWords) {
  const std::array<int32_t, 8> indices_then_values = {9, 10, 63, 0, -1, -2, -3, -4};
  const Buffer pinned = device_->AllocatePinned(sizeof(indices_then_values)).value();
  std::memcpy(pinned.get(), indices_then_values.data(), sizeof(indices_then_values));
  const auto* indices = reinterpret_cast<const int32_t*>(pinned.get());
  ASSERT_EQ(device_->Fill(memory_.get(), 0, kBytes, stream_), absl::OkStatus());
  ASSERT_EQ(
      device_->Scatter(reinterpret_cast<int32_t*>(memory_.get()), indices, indices + 4, 4, stream_),
      absl::OkStatus());
  std::vector<int32_t> expected(kWords);
  for (int i = 0; i < 4; ++i) expected[indices[i]] = indices[4 + i];
  EXPECT_EQ(Read(), expected);
}

TEST_P(DeviceTest, EventsOrderAndTimeStreams) {
  const auto start = device_->CreateEvent().value();
  const auto end = device_->CreateEvent().value();
  const auto other = device_->CreateStream().value();
  EXPECT_TRUE(end->Reached().value());
  std::atomic<bool> first_done = false;
  std::atomic<bool> in_order = false;
  const auto slow = [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    first_done = true;
  };
  ASSERT_EQ(start->Record(stream_), absl::OkStatus());
  ASSERT_EQ(start->Synchronize(), absl::OkStatus());
  ASSERT_EQ(device_->Enqueue(slow, stream_), absl::OkStatus());
  ASSERT_EQ(end->Record(stream_), absl::OkStatus());
  ASSERT_TRUE(end->Reached().ok());
  ASSERT_EQ(end->Block(other->get()), absl::OkStatus());
  ASSERT_EQ(device_->Enqueue([&] { in_order = first_done.load(); }, other->get()),
            absl::OkStatus());
  ASSERT_EQ(device_->Synchronize(other->get()), absl::OkStatus());
  EXPECT_TRUE(in_order);
  EXPECT_TRUE(end->Reached().value());
  EXPECT_GT(end->MicrosecondsSince(*start).value(), 4000);
}

TEST_P(DeviceTest, AGraphRunsOnlyWhenLaunched) {
  ASSERT_EQ(device_->Fill(memory_.get(), 0, kBytes, stream_), absl::OkStatus());
  const auto fill = [&] { return device_->Fill(memory_.get(), 0xFF, kBytes, stream_); };
  const auto graph = device_->Capture(fill, stream_).value();
  EXPECT_EQ(Read()[0], 0);
  ASSERT_EQ(graph->Launch(stream_), absl::OkStatus());
  EXPECT_EQ(Read()[kWords - 1], -1);
}

TEST_P(DeviceTest, WorkThatFailsInAGraphLeavesTheStreamUsable) {
  const auto graph = device_->Capture([] { return absl::AbortedError("no"); }, stream_);
  EXPECT_EQ(graph.ok() ? (*graph)->Launch(stream_) : graph.status(), absl::AbortedError("no"));
  ASSERT_EQ(device_->Fill(memory_.get(), 0, kBytes, stream_), absl::OkStatus());
  EXPECT_EQ(Read()[0], 0);
}

TEST_P(DeviceTest, OnlyAGpuSharesMemory) {
  const auto handle = device_->Export(memory_.get());
  if (!on_gpu()) {
    EXPECT_TRUE(Fails(handle.status(), absl::StatusCode::kUnimplemented, "CUDA"));
    return;
  }
  EXPECT_EQ(handle.value().size(), 64U);
  EXPECT_TRUE(Invalid(device_->Import("short").status(), "5 bytes"));
}

INSTANTIATE_TEST_SUITE_P(Each, DeviceTest, testing::Values(DeviceKind::kHost, DeviceKind::kCuda),
                         [](const auto& info) {
                           return info.param == DeviceKind::kHost ? "Host" : "Cuda";
                         });

TEST(CudaDeviceTest, AnAbsentGpuIsUnavailable) {
  EXPECT_TRUE(Fails(OpenCudaDevice(4096).status(), absl::StatusCode::kUnavailable, "CUDA"));
}

}  // namespace
}  // namespace quire
