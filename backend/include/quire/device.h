// Memory, streams and graphs, so that code above the backends needs no CUDA header.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/types.h"

namespace quire {

enum class DeviceKind : uint8_t { kHost, kCuda };

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kHost;
  int index = 0;
  std::string name;
  size_t memory_bytes = 0;
  int processors = 0;                 // SMs, or hardware threads.
  int compute_capability = 0;         // 90 for Hopper; 0 on the host.
  size_t shared_bytes_per_block = 0;  // 0 on the host.
};

// Memory that is released when its owner is destroyed. Work that uses it must have finished.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A stream that does not synchronise with the default one.
class OwnedStream {
 public:
  virtual ~OwnedStream() = default;
  virtual Stream get() const = 0;
};

// A point in a stream. One never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;
  virtual absl::Status Record(Stream stream) = 0;
  virtual absl::StatusOr<bool> Reached() const = 0;
  virtual absl::Status Synchronize() const = 0;
  // Makes later work on `stream` wait for this point, without blocking the caller.
  virtual absl::Status Block(Stream stream) const = 0;
  // REQUIRES: both events belong to one device and have been reached.
  virtual absl::StatusOr<double> MicrosecondsSince(const Event& start) const = 0;
};

// Recorded work, replayed with the addresses and scalar arguments that it was recorded with.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual absl::Status Launch(Stream stream) = 0;
};

// Thread-safe. Each call selects its own device and leaves the thread's current one as it was.
// Running out of memory is ResourceExhausted. A fault that leaves the device unusable is DataLoss.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual absl::StatusOr<size_t> FreeBytes() const = 0;

  // Uninitialised device memory, aligned to 256 bytes.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;
  // Host memory that Copy reads and writes without blocking.
  virtual absl::StatusOr<Buffer> AllocatePinned(size_t bytes) = 0;

  // Copies between any two of host and device memory, in stream order.
  virtual absl::Status Copy(void* destination, const void* source, size_t bytes, Stream stream) = 0;
  virtual absl::Status Fill(void* destination, uint8_t byte, size_t bytes, Stream stream) = 0;

  // Many copies at once, after the stream's earlier work and in no order among themselves. Host
  // memory comes from AllocatePinned, and `stream` is not the default one.
  struct Transfer {
    void* destination = nullptr;
    const void* source = nullptr;
    size_t bytes = 0;
  };
  virtual absl::Status CopyMany(std::span<const Transfer> transfers, Stream stream) {
    absl::Status status;
    for (const Transfer& each : transfers) {
      if (status.ok()) status = Copy(each.destination, each.source, each.bytes, stream);
    }
    return status;
  }

  // destination[indices[i]] = values[i], in stream order. The indices are distinct. `destination`
  // is device memory, and the other two arrays come from AllocatePinned.
  virtual absl::Status Scatter(int32_t* destination, const int32_t* indices, const int32_t* values,
                               int32_t count, Stream stream) {
    absl::Status status;
    for (int32_t first = 0, end = 1; first < count && status.ok(); first = end++) {
      while (end < count && indices[end] == indices[end - 1] + 1) ++end;
      status = Copy(destination + indices[first], values + first, (end - first) * sizeof(int32_t),
                    stream);
    }
    return status;
  }

  // Whether this device's kernels may use `pointer`. Slow beside a launch.
  virtual bool CanAccess(const void* pointer) const = 0;

  virtual absl::StatusOr<std::unique_ptr<OwnedStream>> CreateStream() = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> CreateEvent() = 0;
  virtual absl::Status Synchronize(Stream stream) = 0;

  // Runs `callback` on the host, in stream order. It must not call the device.
  virtual absl::Status Enqueue(std::function<void()> callback, Stream stream) = 0;

  // Records, without running it, what `work` enqueues on `stream`, which is not the default one.
  // The host has no graphs and calls `work` at each launch, so what it refers to must outlive the
  // graph.
  virtual absl::StatusOr<std::unique_ptr<Graph>> Capture(std::function<absl::Status()> work,
                                                         Stream stream) = 0;

  // CUDA only. An opaque handle by which another process maps a whole result of Allocate.
  virtual absl::StatusOr<std::string> Export(const void* allocation);
  struct Mapping {
    Buffer memory;
    size_t bytes = 0;  // The allocation's real size, as the driver reports it.
  };
  virtual absl::StatusOr<Mapping> Import(std::string_view handle);

  // Yardsticks for a roofline. ReadProbe reads `bytes` of device memory once and does nothing
  // else. MatrixProbe keeps the matrix units busy for `rounds` and returns the FLOPs enqueued.
  virtual absl::Status ReadProbe(const void* data, size_t bytes, Stream stream);
  virtual absl::StatusOr<double> MatrixProbe(int rounds, Stream stream);
};

// The host's memory, where every call finishes before it returns.
std::unique_ptr<Device> OpenHostDevice();

// Unavailable, with the reason, if the build has no CUDA or that device does not answer.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);

}  // namespace quire
