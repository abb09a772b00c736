// One GPU as a Device, over the CUDA runtime.

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "backend/cuda_device/driver.h"
#include "backend/cuda_device/runtime.h"
#include "backend/cuda_device/scatter.h"
#include "kernels/cuda/probes.h"
#include "quire/device.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Owns a handle of the runtime, and releases it with its GPU current.
template <typename Handle, cudaError_t (*Release)(Handle)>
class Owned {
 public:
  Owned(int index, Handle handle) : index_(index), handle_(handle) {}
  ~Owned() {
    const ScopedDevice scope(index_);
    if (handle_ != nullptr) CudaStatus(Release(handle_), "release").IgnoreError();
  }

  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  int index() const { return index_; }
  Handle get() const { return handle_; }

 private:
  int index_;
  Handle handle_;
};

template <cudaError_t (*Release)(void*)>
Buffer OwnMemory(int index, void* memory) {
  return {static_cast<std::byte*>(memory),
          [index](std::byte* data) { const Owned<void*, Release> released(index, data); }};
}

class GpuStream final : public OwnedStream {
 public:
  GpuStream(int index, cudaStream_t stream) : stream_(index, stream) {}

  Stream get() const override { return {stream_.get()}; }

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

class GpuEvent final : public Event {
 public:
  GpuEvent(int index, cudaEvent_t event) : event_(index, event) {}

  absl::Status Record(Stream stream) override {
    const ScopedDevice scope(event_.index());
    return CudaStatus(cudaEventRecord(event_.get(), CudaStream(stream)), "recording an event");
  }

  absl::StatusOr<bool> Reached() const override {
    const ScopedDevice scope(event_.index());
    const cudaError_t error = cudaEventQuery(event_.get());
    if (error == cudaErrorNotReady) {
      cudaGetLastError();
      return false;
    }
    QUIRE_RETURN_IF_ERROR(CudaStatus(error, "querying an event"));
    return true;
  }

  absl::Status Synchronize() const override {
    const ScopedDevice scope(event_.index());
    return CudaStatus(cudaEventSynchronize(event_.get()), "waiting for an event");
  }

  absl::Status Block(Stream stream) const override {
    const ScopedDevice scope(event_.index());
    return CudaStatus(cudaStreamWaitEvent(CudaStream(stream), event_.get(), 0),
                      "making a stream wait for an event");
  }

  absl::StatusOr<double> MicrosecondsSince(const Event& start) const override {
    const auto* earlier = dynamic_cast<const GpuEvent*>(&start);
    if (earlier == nullptr) return absl::InvalidArgumentError("start is another device's event");
    const ScopedDevice scope(event_.index());
    float milliseconds = 0;
    QUIRE_RETURN_IF_ERROR(CudaStatus(
        cudaEventElapsedTime(&milliseconds, earlier->event_.get(), event_.get()), "timing events"));
    return milliseconds * 1e3;
  }

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

class GpuGraph final : public Graph {
 public:
  GpuGraph(int index, cudaGraphExec_t graph) : graph_(index, graph) {}

  absl::Status Launch(Stream stream) override {
    const ScopedDevice scope(graph_.index());
    return CudaStatus(cudaGraphLaunch(graph_.get(), CudaStream(stream)), "launching a graph");
  }

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(DeviceInfo info) : info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<size_t> FreeBytes() const override {
    const ScopedDevice scope(info_.index);
    size_t free = 0;
    size_t total = 0;
    QUIRE_RETURN_IF_ERROR(CudaStatus(cudaMemGetInfo(&free, &total), "asking for free memory"));
    return free;
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    const ScopedDevice scope(info_.index);
    void* memory = nullptr;
    if (const cudaError_t error = cudaMalloc(&memory, std::max<size_t>(bytes, 1))) {
      return CudaStatus(error, absl::StrFormat("allocating %d bytes on %s, which has %d in all",
                                               bytes, info_.name, info_.memory_bytes));
    }
    return OwnMemory<cudaFree>(info_.index, memory);
  }

  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override {
    const ScopedDevice scope(info_.index);
    void* memory = nullptr;
    if (const cudaError_t error = cudaHostAlloc(&memory, std::max<size_t>(bytes, 1),
                                                cudaHostAllocPortable | cudaHostAllocMapped)) {
      return CudaStatus(error, absl::StrFormat("pinning %d bytes of host memory", bytes));
    }
    return OwnMemory<cudaFreeHost>(info_.index, memory);
  }

  absl::Status Copy(void* destination, const void* source, size_t bytes, Stream stream) override {
    if (bytes == 0) return absl::OkStatus();
    const ScopedDevice scope(info_.index);
    return CudaStatus(
        cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, CudaStream(stream)),
        "copying memory");
  }

  absl::Status Fill(void* destination, uint8_t byte, size_t bytes, Stream stream) override {
    if (bytes == 0) return absl::OkStatus();
    const ScopedDevice scope(info_.index);
    return CudaStatus(cudaMemsetAsync(destination, byte, bytes, CudaStream(stream)),
                      "filling memory");
  }

#if CUDART_VERSION >= 13000
  // One call for the whole list, on the copy engines, which leaves every SM to attention.
  absl::Status CopyMany(std::span<const Transfer> transfers, Stream stream) override {
    std::vector<void*> destinations;
    std::vector<const void*> sources;
    std::vector<size_t> sizes;
    for (const Transfer& each : transfers) {
      if (each.bytes == 0) continue;
      destinations.push_back(each.destination);
      sources.push_back(each.source);
      sizes.push_back(each.bytes);
    }
    if (sizes.empty()) return absl::OkStatus();
    cudaMemcpyAttributes attributes = {};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
    size_t first_with_attributes = 0;
    const ScopedDevice scope(info_.index);
    return CudaStatus(
        cudaMemcpyBatchAsync(destinations.data(), sources.data(), sizes.data(), sizes.size(),
                             &attributes, &first_with_attributes, 1, CudaStream(stream)),
        "copying a batch of memory");
  }
#endif

  absl::Status Scatter(int32_t* destination, const int32_t* indices, const int32_t* values,
                       int32_t count, Stream stream) override {
    if (count <= 0) return absl::OkStatus();
    const ScopedDevice scope(info_.index);
    return CudaStatus(LaunchScatter(destination, indices, values, count, CudaStream(stream)),
                      "launching a scatter");
  }

  bool CanAccess(const void* pointer) const override {
    const ScopedDevice scope(info_.index);
    cudaPointerAttributes attributes = {};
    if (!CudaStatus(cudaPointerGetAttributes(&attributes, pointer), "pointer").ok()) return false;
    if (attributes.type == cudaMemoryTypeDevice) return attributes.device == info_.index;
    return attributes.type != cudaMemoryTypeUnregistered && attributes.devicePointer == pointer;
  }

  absl::StatusOr<std::unique_ptr<OwnedStream>> CreateStream() override {
    const ScopedDevice scope(info_.index);
    cudaStream_t stream = nullptr;
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
    return std::make_unique<GpuStream>(info_.index, stream);
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    const ScopedDevice scope(info_.index);
    cudaEvent_t event = nullptr;
    QUIRE_RETURN_IF_ERROR(CudaStatus(cudaEventCreate(&event), "creating an event"));
    return std::make_unique<GpuEvent>(info_.index, event);
  }

  absl::Status Synchronize(Stream stream) override {
    const ScopedDevice scope(info_.index);
    return CudaStatus(cudaStreamSynchronize(CudaStream(stream)), "waiting for a stream");
  }

  absl::Status Enqueue(std::function<void()> callback, Stream stream) override {
    using Callback = std::function<void()>;
    const ScopedDevice scope(info_.index);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cudaStreamIsCapturing(CudaStream(stream), &capture), "enqueuing a callback"));
    if (capture != cudaStreamCaptureStatusNone) {
      return absl::FailedPreconditionError(
          "a callback runs once and cannot be part of a graph; enqueue it after each launch");
    }
    auto* pending = new Callback(std::move(callback));
    const cudaError_t error = cudaLaunchHostFunc(
        CudaStream(stream),
        [](void* data) { (*std::unique_ptr<Callback>(static_cast<Callback*>(data)))(); }, pending);
    if (error != cudaSuccess) delete pending;
    return CudaStatus(error, "enqueuing a callback");
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(std::function<absl::Status()> work,
                                                 Stream stream) override {
    if (stream.handle == nullptr) {
      return InvalidArgument("stream is the default one; capture on a stream from CreateStream");
    }
    const ScopedDevice scope(info_.index);
    // This mode catches an allocation or a wait inside `work`, and leaves other threads free.
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cudaStreamBeginCapture(CudaStream(stream), cudaStreamCaptureModeThreadLocal),
                   "beginning a capture"));
    absl::Status status = work();
    cudaGraph_t graph = nullptr;
    status.Update(CudaStatus(cudaStreamEndCapture(CudaStream(stream), &graph), "ending a capture"));
    const Owned<cudaGraph_t, cudaGraphDestroy> recording(info_.index, graph);
    QUIRE_RETURN_IF_ERROR(status);
    cudaGraphExec_t executable = nullptr;
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cudaGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph"));
    return std::make_unique<GpuGraph>(info_.index, executable);
  }

  absl::StatusOr<std::string> Export(const void* allocation) override {
    const ScopedDevice scope(info_.index);
    cudaIpcMemHandle_t handle = {};
    QUIRE_RETURN_IF_ERROR(CudaStatus(cudaIpcGetMemHandle(&handle, const_cast<void*>(allocation)),
                                     "exporting an allocation"));
    return std::string(handle.reserved, sizeof(handle.reserved));
  }

  absl::StatusOr<Mapping> Import(std::string_view handle) override {
    cudaIpcMemHandle_t ipc = {};
    if (handle.size() != sizeof(ipc.reserved)) {
      return InvalidArgument("handle has %d bytes, but a CUDA IPC handle has %d", handle.size(),
                             sizeof(ipc.reserved));
    }
    std::memcpy(ipc.reserved, handle.data(), handle.size());
    const ScopedDevice scope(info_.index);
    void* memory = nullptr;
    if (const cudaError_t error =
            cudaIpcOpenMemHandle(&memory, ipc, cudaIpcMemLazyEnablePeerAccess)) {
      absl::Status status = CudaStatus(error, "handle cannot be opened");
      if (absl::IsDataLoss(status) || absl::IsResourceExhausted(status)) return status;
      return InvalidArgument("%s; it must come from another running process on this host",
                             std::string(status.message()));
    }
    Buffer mapped = OwnMemory<cudaIpcCloseMemHandle>(info_.index, memory);
    const std::optional<size_t> bytes = BytesToEndOfAllocation(memory);
    if (!bytes) return absl::InternalError("the driver does not know an imported mapping's size");
    return Mapping{.memory = std::move(mapped), .bytes = *bytes};
  }

  absl::Status ReadProbe(const void* data, size_t bytes, Stream stream) override {
    const ScopedDevice scope(info_.index);
    return CudaStatus(cuda::LaunchReadProbe(data, bytes, CudaStream(stream)),
                      "launching the read probe");
  }

  absl::StatusOr<double> MatrixProbe(int rounds, Stream stream) override {
    const ScopedDevice scope(info_.index);
    double flops = 0;
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cuda::LaunchMatrixProbe(rounds, info_.processors, info_.compute_capability,
                                           CudaStream(stream), &flops),
                   "launching the matrix probe"));
    return flops;
  }

 private:
  DeviceInfo info_;
};

absl::StatusOr<DeviceInfo> StartGpu(int index) {
  int count = 0;
  QUIRE_RETURN_IF_ERROR(CudaStatus(cudaGetDeviceCount(&count), "no CUDA device answers"));
  if (index < 0 || index >= count) {
    return InvalidArgument("device is %d, but this process sees %d CUDA device(s), numbered from 0",
                           index, count);
  }
  cudaDeviceProp properties = {};
  QUIRE_RETURN_IF_ERROR(
      CudaStatus(cudaGetDeviceProperties(&properties, index), "describing the CUDA device"));
  // Creating the context now reports a card that is full or taken where `auto` can still react.
  // Unlike the customary cudaFree(nullptr), this is legal while a graph is being captured.
  const ScopedDevice scope(index);
  QUIRE_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(index), "starting the CUDA device"));
  return DeviceInfo{
      .kind = DeviceKind::kCuda,
      .index = index,
      .name = properties.name,
      .memory_bytes = properties.totalGlobalMem,
      .processors = properties.multiProcessorCount,
      .compute_capability = properties.major * 10 + properties.minor,
      .shared_bytes_per_block = properties.sharedMemPerBlockOptin,
  };
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  absl::StatusOr<DeviceInfo> info = StartGpu(index);
  if (!info.ok()) return absl::UnavailableError(info.status().message());
  return std::make_unique<GpuDevice>(*std::move(info));
}

}  // namespace quire
