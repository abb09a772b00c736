// Brings one call's tensors to the device and its results back.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/device.h"
#include "quire/v1/attention.pb.h"
#include "server/call.h"
#include "server/exchange.h"
#include "server/executor.h"
#include "server/region.h"
#include "server/staging.h"

namespace quire {

// What the calls of one server share on their way to the device.
struct DeviceAccess {
  Device& device;
  Executor& executor;
  StagingPool& staging;
  MessageMemory& messages;
};

// What a request's tensor must be. `field` is a literal that names it in errors.
struct TensorSpec {
  const char* field = "";
  int64_t tokens = 0;
  int64_t heads = 1;
  int64_t dim = 1;
  DType type = DType::kFloat32;

  uint64_t elements() const { return static_cast<uint64_t>(tokens) * heads * dim; }
};

// Describe the tensors with the Add calls, which check them and touch no memory, then Run, then
// Finish. Tensors in CUDA IPC regions are used where they lie. The others share one staging buffer,
// which takes one copy each way. A large one is copied on a stream of its own, while the kernels of
// other calls run.
//
// Not thread-safe, but Finish may run on another thread than Run. The destructor waits for the
// device, so nothing is released while it is in use.
class Transfer {
 public:
  using Part = size_t;
  using Work = std::function<absl::Status(Stream)>;

  // Without `regions`, slices are refused.
  Transfer(const DeviceAccess& access, const RegionTable* regions)
      : access_(access), regions_(regions) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  // The inputs stay valid until Run returns.
  absl::StatusOr<Part> AddInput(const v1::Tensor& tensor, const TensorSpec& spec);
  Part AddArray(const void* data, size_t bytes);
  Part AddScratch(size_t bytes);

  // The result goes to `slice` or, without one, to `reply`, which stays valid until Finish returns.
  absl::StatusOr<Part> AddOutput(const TensorSpec& spec, const v1::RegionSlice* slice,
                                 v1::Tensor& reply, bool as_values);

  // Uploads the inputs, runs `work` in the call's turn and starts the download.
  absl::Status Run(const Call& call, const Work& work);

  // For `work`: where a part is on the device.
  void* Address(Part part) const;

  // After Run has succeeded: whether Finish would return without waiting for the device.
  bool Ready() const;

  // After Run has succeeded: waits for the results, and for memory to hold those that go in the
  // response, and delivers them. Keep the lease until the response has been sent.
  absl::StatusOr<ByteBudget::Lease> Finish(const Call& call);

 private:
  enum class Role : uint8_t { kInput, kOutput, kScratch };

  struct Item {
    Role role = Role::kInput;
    TensorSpec spec = {};
    size_t bytes = 0;
    const void* source = nullptr;  // An input on the host.
    v1::Tensor* reply = nullptr;   // An output for the response.
    bool as_values = false;        // Either of those is floats, to convert from or to spec.type.
    std::shared_ptr<const Region> region = nullptr;
    uint64_t region_offset = 0;
    size_t staging_offset = 0;

    bool staged() const { return region == nullptr || region->device_memory() == nullptr; }
  };

  struct Range {
    size_t begin = 0;
    size_t end = 0;

    size_t size() const { return end - begin; }
  };

  Part Add(Item item);
  absl::Status Locate(const v1::RegionSlice& slice, const std::string& field, Item& item) const;
  Range LayOut(Role role, size_t begin);
  absl::Status Gather(const Item& item) const;
  absl::Status Enqueue(const Call& call, const Work& work);
  absl::Status Upload(Stream stream) const;
  absl::Status Download(Stream stream) const;
  // Whether kernels use these items where they lie on the host.
  bool UsesPinned(Role role) const;
  absl::Status Deliver(const Item& item) const;

  const DeviceAccess& access_;
  const RegionTable* const regions_;
  std::vector<Item> items_;
  uint64_t reply_bytes_ = 0;
  Range inputs_;
  Range outputs_;
  StagingPool::Lease staging_;
  std::optional<Stream> compute_;  // Once the call has had its turn.
  bool in_flight_ = false;
};

}  // namespace quire
