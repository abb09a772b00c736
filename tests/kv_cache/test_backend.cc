#include "tests/kv_cache/test_backend.h"

#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "quire/registry.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using Work = std::function<absl::Status()>;

absl::Status NotNeeded() { return absl::UnimplementedError("no test needs this"); }

struct Queue {
  std::deque<Work> work;
  size_t done = 0;
};

// The end of the work that a stream had at some moment.
struct Mark {
  Queue* queue = nullptr;
  size_t position = 0;
};

class SimulatedGpu final : public Device {
 public:
  absl::Status Push(Work work, Stream stream) {
    const std::lock_guard lock(mutex_);
    QueueOf(stream).work.push_back(std::move(work));
    return absl::OkStatus();
  }

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<size_t> FreeBytes() const override { return host_->FreeBytes(); }
  bool CanAccess(const void* /*pointer*/) const override { return true; }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    QUIRE_ASSIGN_OR_RETURN(Buffer buffer, AllocatePinned(bytes));
    const std::lock_guard lock(mutex_);
    sizes_[buffer.get()] = bytes;
    return buffer;
  }

  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override {
    QUIRE_ASSIGN_OR_RETURN(Buffer buffer, host_->Allocate(bytes));
    std::memset(buffer.get(), 0xFF, bytes);
    return buffer;
  }

  absl::Status Copy(void* destination, const void* source, size_t bytes, Stream stream) override {
    return Push([=, this] { return host_->Copy(destination, source, bytes, {}); }, stream);
  }

  absl::Status Fill(void* destination, uint8_t byte, size_t bytes, Stream stream) override {
    return Push([=, this] { return host_->Fill(destination, byte, bytes, {}); }, stream);
  }

  absl::StatusOr<std::unique_ptr<OwnedStream>> CreateStream() override {
    const std::lock_guard lock(mutex_);
    return std::make_unique<SimulatedStream>(queues_.emplace_back());
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<SimulatedEvent>(*this);
  }

  absl::Status Synchronize(Stream stream) override {
    const std::lock_guard lock(mutex_);
    return RunTo(EndOf(stream));
  }

  absl::Status Enqueue(std::function<void()> callback, Stream stream) override {
    return Push([=, this] { return host_->Enqueue(callback, {}); }, stream);
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(Work /*work*/, Stream /*stream*/) override {
    return NotNeeded();
  }

  absl::StatusOr<std::string> Export(const void* allocation) override {
    return std::string(reinterpret_cast<const char*>(&allocation), sizeof(allocation));
  }

  absl::StatusOr<Mapping> Import(std::string_view handle) override {
    std::byte* memory = nullptr;
    if (handle.size() == sizeof(memory)) std::memcpy(&memory, handle.data(), handle.size());
    const std::lock_guard lock(mutex_);
    if (!sizes_.contains(memory)) return absl::InvalidArgumentError("no such allocation");
    return Mapping{Buffer(memory, [](std::byte* /*memory*/) {}), sizes_[memory]};
  }

 private:
  class SimulatedStream final : public OwnedStream {
   public:
    explicit SimulatedStream(Queue& queue) : queue_(queue) {}
    Stream get() const override { return {&queue_}; }

   private:
    Queue& queue_;
  };

  class SimulatedEvent final : public Event {
   public:
    explicit SimulatedEvent(SimulatedGpu& gpu) : gpu_(gpu) {}

    absl::Status Record(Stream stream) override {
      const std::lock_guard lock(gpu_.mutex_);
      mark_ = gpu_.EndOf(stream);
      return absl::OkStatus();
    }
    absl::StatusOr<bool> Reached() const override {
      const std::lock_guard lock(gpu_.mutex_);
      return mark_.queue == nullptr || mark_.queue->done >= mark_.position;
    }
    absl::Status Synchronize() const override {
      const std::lock_guard lock(gpu_.mutex_);
      return gpu_.RunTo(mark_);
    }
    absl::Status Block(Stream stream) const override {
      return gpu_.Push([&gpu = gpu_, mark = mark_] { return gpu.RunTo(mark); }, stream);
    }
    absl::StatusOr<double> MicrosecondsSince(const Event& /*start*/) const override {
      return NotNeeded();
    }

   private:
    SimulatedGpu& gpu_;
    Mark mark_;
  };

  Queue& QueueOf(Stream stream) {
    return stream.handle == nullptr ? queues_.front() : *static_cast<Queue*>(stream.handle);
  }

  Mark EndOf(Stream stream) {
    Queue& queue = QueueOf(stream);
    return {&queue, queue.done + queue.work.size()};
  }

  // As on a GPU, a kernel's failure is permanent.
  absl::Status RunTo(Mark mark) {
    while (mark.queue != nullptr && mark.queue->done < mark.position) {
      const Work work = std::move(mark.queue->work.front());
      mark.queue->work.pop_front();
      if (fault_.empty()) {
        if (const absl::Status status = work(); !status.ok()) fault_ = status.ToString();
      }
      ++mark.queue->done;
    }
    return fault_.empty() ? absl::OkStatus() : absl::DataLossError(fault_);
  }

  const std::unique_ptr<Device> host_ = OpenHostDevice();
  const DeviceInfo info_ = {.kind = DeviceKind::kCuda, .name = "simulated"};
  std::mutex mutex_;
  std::list<Queue> queues_ = std::list<Queue>(1);
  std::map<const std::byte*, size_t> sizes_;
  std::string fault_;
};

// The reference backend, with hooks and perhaps behind a SimulatedGpu.
class HookedBackend final : public AttentionBackend {
 public:
  HookedBackend(bool simulate, Work hook, Work prepare_hook)
      : gpu_(simulate ? std::make_unique<SimulatedGpu>() : nullptr),
        hook_(std::move(hook)),
        prepare_hook_(std::move(prepare_hook)) {}

  std::string_view name() const override { return "hooked"; }
  Device& device() const override { return gpu_ ? *gpu_ : reference_->device(); }

  absl::Status Supports(const AttentionConfig& config) const override {
    return reference_->Supports(config);
  }
  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                        const BatchLimits& limits) const override {
    return reference_->WorkspaceBytes(config, limits);
  }
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream /*stream*/) override {
    if (prepare_hook_) QUIRE_RETURN_IF_ERROR(prepare_hook_());
    QUIRE_ASSIGN_OR_RETURN(auto plan, reference_->Prepare(config, limits, workspace, {}));
    return std::make_unique<HookedPlan>(*this, std::move(plan));
  }
  absl::Status CopyPages(const CopyPagesArgs& args, Stream stream) override {
    return Launch([this, args] { return reference_->CopyPages(args, {}); }, stream);
  }
  absl::Status WriteKv(const WriteKvArgs& /*args*/, Stream /*stream*/) override {
    return NotNeeded();
  }
  absl::Status Merge(const MergeArgs& /*args*/, Stream /*stream*/) override { return NotNeeded(); }

 private:
  class HookedPlan final : public Plan {
   public:
    HookedPlan(HookedBackend& backend, std::shared_ptr<Plan> plan)
        : backend_(backend), plan_(std::move(plan)) {}

    absl::Status Schedule(const Batch& batch, Stream stream) override {
      return backend_.Launch([plan = plan_, batch] { return plan->Schedule(batch, {}); }, stream);
    }
    absl::Status Attend(const AttendArgs& args, Stream stream) override {
      return backend_.Launch(
          [&hook = backend_.hook_, plan = plan_, args] {
            if (hook) QUIRE_RETURN_IF_ERROR(hook());
            return plan->Attend(args, {});
          },
          stream);
    }
    std::string Describe() const override { return "hooked"; }

   private:
    HookedBackend& backend_;
    const std::shared_ptr<Plan> plan_;  // Queued work may outlive this object, as kernels do.
  };

  absl::Status Launch(Work work, Stream stream) {
    return gpu_ ? gpu_->Push(std::move(work), stream) : work();
  }

  const std::unique_ptr<AttentionBackend> reference_ = CreateBackend("reference").value();
  const std::unique_ptr<SimulatedGpu> gpu_;
  const Work hook_;
  const Work prepare_hook_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AttentionBackend>> MakeTestBackend(TestDevice device, Work hook,
                                                                  Work prepare_hook) {
  if (device == TestDevice::kCuda) return CreateBackend("cuda");
  return std::make_unique<HookedBackend>(device == TestDevice::kSimulatedGpu, std::move(hook),
                                         std::move(prepare_hook));
}

}  // namespace quire
