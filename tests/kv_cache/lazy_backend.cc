#include "tests/kv_cache/lazy_backend.h"

#include <functional>
#include <utility>
#include <vector>

#include "backend/status_macros.h"
#include "quire/registry.h"

namespace quire {
namespace {

class Queue {
 public:
  size_t size() const { return work_.size(); }
  size_t done() const { return done_; }

  absl::Status Push(std::function<absl::Status()> work) {
    work_.push_back(std::move(work));
    return absl::OkStatus();
  }

  absl::Status RunUntil(size_t end) {
    while (done_ < end) QUIRE_RETURN_IF_ERROR(work_[done_++]());
    return absl::OkStatus();
  }

 private:
  std::vector<std::function<absl::Status()>> work_;
  size_t done_ = 0;
};

absl::Status NotNeeded() { return absl::UnimplementedError("the cache does not use this"); }

class LazyEvent final : public Event {
 public:
  explicit LazyEvent(Queue& queue) : queue_(queue) {}

  absl::Status Record(Stream) override {
    position_ = queue_.size();
    return absl::OkStatus();
  }
  absl::StatusOr<bool> Reached() const override { return queue_.done() >= position_; }
  absl::Status Synchronize() const override { return queue_.RunUntil(position_); }
  absl::Status Block(Stream) const override { return absl::OkStatus(); }
  absl::StatusOr<double> MicrosecondsSince(const Event&) const override { return NotNeeded(); }

 private:
  Queue& queue_;
  size_t position_ = 0;
};

class LazyDevice final : public Device {
 public:
  LazyDevice(Device& host, Queue& queue) : host_(host), queue_(queue) {}

  const DeviceInfo& info() const override { return host_.info(); }
  absl::StatusOr<size_t> FreeBytes() const override { return host_.FreeBytes(); }
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return host_.Allocate(bytes); }
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override { return host_.Allocate(bytes); }
  bool CanAccess(const void*) const override { return true; }

  absl::Status Copy(void* destination, const void* source, size_t bytes, Stream) override {
    return queue_.Push([=, this] { return host_.Copy(destination, source, bytes, {}); });
  }
  absl::Status Fill(void*, uint8_t, size_t, Stream) override { return NotNeeded(); }
  absl::StatusOr<std::unique_ptr<OwnedStream>> CreateStream() override {
    return host_.CreateStream();
  }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<LazyEvent>(queue_);
  }
  absl::Status Synchronize(Stream) override { return queue_.RunUntil(queue_.size()); }
  absl::Status Enqueue(std::function<void()> callback, Stream) override {
    return queue_.Push([callback = std::move(callback)] {
      callback();
      return absl::OkStatus();
    });
  }
  absl::StatusOr<std::unique_ptr<Graph>> Capture(std::function<absl::Status()>, Stream) override {
    return NotNeeded();
  }

 private:
  Device& host_;
  Queue& queue_;
};

class LazyPlan final : public Plan {
 public:
  LazyPlan(std::shared_ptr<Plan> plan, Queue& queue) : plan_(std::move(plan)), queue_(queue) {}

  absl::Status Schedule(const Batch& batch, Stream) override {
    return queue_.Push([plan = plan_, batch] { return plan->Schedule(batch, {}); });
  }
  absl::Status Attend(const AttendArgs& args, Stream) override {
    return queue_.Push([plan = plan_, args] { return plan->Attend(args, {}); });
  }
  std::string Describe() const override { return "lazy"; }

 private:
  std::shared_ptr<Plan> plan_;  // Queued work outlives the plan, as kernels do.
  Queue& queue_;
};

class LazyBackend final : public AttentionBackend {
 public:
  explicit LazyBackend(const bool* fail_prepare) : fail_prepare_(fail_prepare) {}

  std::string_view name() const override { return "lazy"; }
  Device& device() const override { return device_; }
  absl::Status Supports(const AttentionConfig& config) const override {
    return reference_->Supports(config);
  }
  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                        const BatchLimits& limits) const override {
    return reference_->WorkspaceBytes(config, limits);
  }
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream) override {
    if (fail_prepare_ != nullptr && *fail_prepare_) return absl::ResourceExhaustedError("memory");
    QUIRE_ASSIGN_OR_RETURN(auto plan, reference_->Prepare(config, limits, workspace, {}));
    return std::make_unique<LazyPlan>(std::move(plan), queue_);
  }
  absl::Status CopyPages(const CopyPagesArgs& args, Stream) override {
    return queue_.Push([this, args] { return reference_->CopyPages(args, {}); });
  }
  absl::Status WriteKv(const WriteKvArgs&, Stream) override { return NotNeeded(); }
  absl::Status Merge(const MergeArgs&, Stream) override { return NotNeeded(); }

 private:
  const bool* fail_prepare_;
  std::unique_ptr<AttentionBackend> reference_ = CreateBackend("reference").value();
  Queue queue_;
  mutable LazyDevice device_{reference_->device(), queue_};
};

}  // namespace

std::unique_ptr<AttentionBackend> MakeLazyBackend(const bool* fail_prepare) {
  return std::make_unique<LazyBackend>(fail_prepare);
}

}  // namespace quire
