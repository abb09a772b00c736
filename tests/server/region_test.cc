#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "client/shared_memory.h"
#include "tests/server/fixture.h"

namespace quire {
namespace {

// A shared-memory object that the test can still resize after registering it.
class SharedObject {
 public:
  explicit SharedObject(off_t bytes) { Resize(bytes); }
  ~SharedObject() {
    close(file_);
    shm_unlink(name.c_str());
  }

  void Resize(off_t bytes) const { ASSERT_EQ(ftruncate(file_, bytes), 0); }
  off_t size() const { return lseek(file_, 0, SEEK_END); }
  std::string Read() const {
    std::string bytes(size(), 1);
    EXPECT_EQ(pread(file_, bytes.data(), bytes.size(), 0), std::ssize(bytes));
    return bytes;
  }

  const std::string name = absl::StrCat("/quire-test-", getpid());

 private:
  const int file_ = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
};

// The tiny model has 4 heads, so the LSE of this one-token step takes 16 bytes.
class RegionTest : public ServiceFixture {
 protected:
  void Begin(TestDevice device) {
    options.regions = {.shared_memory = true, .cuda_ipc = device != TestDevice::kHost};
    options.limits.max_session_regions = 2;
    Start(device);
    session = Open();
    client.emplace(*session, options.model);
    ASSERT_OK(client->Prefill(1, Count(6)));
    ASSERT_OK(session->Wait(client->Begin(1, batch)));
    data = client->Inputs(batch, 0);
  }

  Ticket AttendWithLseIn(Slice slice) {
    LayerTensors tensors = data.Inline();
    tensors.lse = slice;
    return session->Attend(1, 0, tensors);
  }

  absl::Status Register(uint64_t region, const std::string& name, uint64_t size) {
    return session->Wait(session->RegisterSharedMemory(region, name, size)).status();
  }

  // Runs the layer with every tensor in region 1, which is `memory`.
  void ExpectRightResultsIn(std::byte* memory) {
    uint64_t end = 0;
    const auto place = [&](const std::string& bytes) {
      std::memcpy(memory + end, bytes.data(), bytes.size());
      end += bytes.size();
      return Slice{1, end - bytes.size(), bytes.size()};
    };
    const LayerTensors tensors = {.query = {.slice = place(data.query)},
                                  .key = {.slice = place(data.key)},
                                  .value = {.slice = place(data.value)},
                                  .output = place(std::string(data.query.size(), '\xFF')),
                                  .lse = place(std::string(16, '\xFF'))};
    const auto response = session->Wait(session->Attend(1, 0, tensors));
    ASSERT_OK(response);
    EXPECT_EQ(response->attended().output().data(), "");
    const auto read = [&](Slice slice) {
      return std::string(reinterpret_cast<const char*>(memory + slice.offset), slice.size);
    };
    EXPECT_OK(client->Check(batch, 0, read(*tensors.output), read(*tensors.lse)));
  }

  const CheckedClient::Batch batch = {{1, {42}}};
  std::unique_ptr<ClientSession> session;
  std::optional<CheckedClient> client;
  LayerData data;
};

TEST_F(RegionTest, SharedMemoryCarriesEveryTensor) {
  for (const TestDevice device : {TestDevice::kHost, TestDevice::kSimulatedGpu}) {
    Begin(device);
    const Buffer memory = CreateSharedRegion(*session, 1, 4096).value();
    ExpectRightResultsIn(memory.get());
    session.reset();
  }
}

TEST_F(RegionTest, DeviceMemoryCarriesEveryTensor) {
  Begin(TestDevice::kSimulatedGpu);
  const Buffer memory = backend->device().Allocate(4096).value();
  const std::string handle = backend->device().Export(memory.get()).value();
  EXPECT_TRUE(Fails(session->Wait(session->RegisterCudaIpc(1, handle, 4097)),
                    Code::kInvalidArgument, "size is 4097"));
  EXPECT_TRUE(Fails(session->Wait(session->RegisterCudaIpc(1, "nonsense", 16)),
                    Code::kInvalidArgument, "cuda_ipc_handle"));
  ASSERT_OK(session->Wait(session->RegisterCudaIpc(1, handle, 4096)));
  ExpectRightResultsIn(memory.get());
}

TEST_F(RegionTest, OnlySlicesInsideTheRegionAreTouched) {
  Begin(TestDevice::kHost);
  const SharedObject object(4096);
  ASSERT_OK(Register(1, object.name, 4096));
  const auto attend = [&](uint64_t offset, uint64_t size) {
    return session->Wait(AttendWithLseIn({1, offset, size}));
  };
  EXPECT_TRUE(Fails(attend(4090, 16), Code::kInvalidArgument, "lse.offset is 4090"));
  // These wrap around. The second is aligned, so that only the bounds can refuse it.
  for (const uint64_t offset : {-uint64_t{8}, -uint64_t{16}}) {
    EXPECT_TRUE(Fails(attend(offset, 16), Code::kInvalidArgument,
                      absl::StrCat("lse.offset is ", offset, " and its size is 16")));
  }
  EXPECT_TRUE(Fails(attend(8, 16), Code::kInvalidArgument, "multiple of 16"));
  EXPECT_TRUE(Fails(attend(0, 32), Code::kInvalidArgument, "lse.size has 32"));
  EXPECT_EQ(object.Read(), std::string(4096, 0));

  EXPECT_OK(attend(4080, 16));
  EXPECT_EQ(object.Read().substr(0, 4080), std::string(4080, 0));
  EXPECT_NE(object.Read().substr(4080), std::string(16, 0));

  EXPECT_TRUE(Fails(Register(2, object.name, 8192), Code::kInvalidArgument, "size is 8192"));
  object.Resize(1024);
  EXPECT_TRUE(Fails(attend(4080, 16), Code::kInvalidArgument, "shrunk"));
  EXPECT_OK(attend(0, 16));
}

TEST_F(RegionTest, ARegionThatShrinksDuringACallFailsOnlyThatCall) {
  Begin(TestDevice::kHost);
  const SharedObject object(4096);
  ASSERT_OK(Register(1, object.name, 4096));
  const int before = gate.arrivals();
  gate.Close();
  const Ticket ticket = AttendWithLseIn({1, 4080, 16});
  ASSERT_TRUE(Eventually([&] { return gate.arrivals() > before; }));
  object.Resize(0);
  gate.Open();
  EXPECT_TRUE(Fails(session->Wait(ticket), Code::kInvalidArgument, "shrunk"));
  EXPECT_EQ(object.size(), 0);
  EXPECT_OK(session->Wait(session->Attend(1, 0, data.Inline())));
}

TEST_F(RegionTest, UnregisteringNeverCutsACallShort) {
  Begin(TestDevice::kSimulatedGpu);
  const SharedObject object(16);
  ASSERT_OK(Register(1, object.name, 16));
  const int before = gate.arrivals();
  gate.Close();
  AttendWithLseIn({1, 0, 16});
  session->UnregisterRegion(1);
  session->Admit(2, {});  // Once this shows, the region is gone and the kernel has not run.
  ASSERT_TRUE(Eventually([&] { return gate.arrivals() > before && stats().sequences() == 2; }));
  gate.Open();
  EXPECT_OK(session->WaitAll());
  EXPECT_NE(object.Read(), std::string(16, 0));

  for (int i = 0; i < 1000; ++i) {
    ASSERT_OK(Register(2, object.name, 16));
    ASSERT_OK(session->Wait(AttendWithLseIn({2, 0, 16})));
    ASSERT_OK(session->Wait(session->UnregisterRegion(2)));
  }
}

TEST_F(RegionTest, RegionsAreCountedNamedAndOwned) {
  Begin(TestDevice::kHost);
  const SharedObject object(16);
  for (const std::string& name : {object.name.substr(1), object.name + "/x", object.name + "-no"}) {
    EXPECT_TRUE(Fails(Register(1, name, 16), Code::kInvalidArgument, "shared_memory_name"));
  }
  EXPECT_TRUE(Fails(Register(1, object.name, 0), Code::kInvalidArgument, "size is 0"));
  ASSERT_OK(Register(1, object.name, 16));
  EXPECT_TRUE(Fails(Register(1, object.name, 16), Code::kAlreadyExists, "region 1"));
  ASSERT_OK(Register(2, object.name, 16));
  EXPECT_TRUE(Fails(Register(3, object.name, 16), Code::kResourceExhausted, "max_session_regions"));
  const auto other = Open();
  EXPECT_TRUE(Fails(other->Wait(other->UnregisterRegion(1)), Code::kNotFound));
}

}  // namespace
}  // namespace quire
