// The host as a Device: every call does its work before it returns.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "quire/device.h"

namespace quire {
namespace {

constexpr size_t kAlignment = 256;

// The value of the first "key: value" line in a file under /proc.
std::optional<std::string> ReadField(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(':');
    if (line.starts_with(key) && colon != std::string::npos) {
      std::string value = line.substr(colon + 1);
      absl::StripAsciiWhitespace(&value);
      return value;
    }
  }
  return std::nullopt;
}

// A container's limit is often far below the machine's memory.
size_t ContainerLimitBytes() {
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (size_t bytes = 0; std::ifstream(path) >> bytes) return bytes;
  }
  return std::numeric_limits<size_t>::max();
}

size_t PagesToBytes(int64_t pages) { return pages * sysconf(_SC_PAGESIZE); }

int UsableProcessors() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

class HostStream final : public OwnedStream {
 public:
  Stream get() const override { return {}; }
};

class HostEvent final : public Event {
 public:
  absl::Status Record(Stream /*stream*/) override {
    time_ = std::chrono::steady_clock::now();
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Reached() const override { return true; }
  absl::Status Synchronize() const override { return absl::OkStatus(); }
  absl::Status Block(Stream /*stream*/) const override { return absl::OkStatus(); }

  absl::StatusOr<double> MicrosecondsSince(const Event& start) const override {
    const auto* earlier = dynamic_cast<const HostEvent*>(&start);
    if (earlier == nullptr) return absl::InvalidArgumentError("start is another device's event");
    return std::chrono::duration<double, std::micro>(time_.load() - earlier->time_.load()).count();
  }

 private:
  std::atomic<std::chrono::steady_clock::time_point> time_;
};

class HostGraph final : public Graph {
 public:
  explicit HostGraph(std::function<absl::Status()> work) : work_(std::move(work)) {}

  absl::Status Launch(Stream /*stream*/) override { return work_(); }

 private:
  std::function<absl::Status()> work_;
};

class HostDevice final : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<size_t> FreeBytes() const override {
    // MemAvailable counts the page cache that the kernel would give up, and sysconf does not.
    const std::string field = ReadField("/proc/meminfo", "MemAvailable").value_or("");
    size_t kibibytes = 0;
    const size_t available = absl::SimpleAtoi(absl::StripSuffix(field, " kB"), &kibibytes)
                                 ? kibibytes * 1024
                                 : PagesToBytes(sysconf(_SC_AVPHYS_PAGES));
    return std::min(available, info_.memory_bytes);
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    // Linux would grant more than it has, and kill the process once the pages were touched.
    void* memory = nullptr;
    if (bytes > info_.memory_bytes ||
        posix_memalign(&memory, kAlignment, std::max<size_t>(bytes, 1)) != 0) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "cannot allocate %d bytes on a host with %d; ask for less", bytes, info_.memory_bytes));
    }
    return Buffer(static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); });
  }

  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override { return Allocate(bytes); }

  absl::Status Copy(void* destination, const void* source, size_t bytes,
                    Stream /*stream*/) override {
    if (bytes > 0) std::memcpy(destination, source, bytes);
    return absl::OkStatus();
  }

  absl::Status Fill(void* destination, uint8_t byte, size_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memset(destination, byte, bytes);
    return absl::OkStatus();
  }

  bool CanAccess(const void* pointer) const override { return pointer != nullptr; }

  absl::StatusOr<std::unique_ptr<OwnedStream>> CreateStream() override {
    return std::make_unique<HostStream>();
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<HostEvent>();
  }

  absl::Status Synchronize(Stream /*stream*/) override { return absl::OkStatus(); }

  absl::Status Enqueue(std::function<void()> callback, Stream /*stream*/) override {
    callback();
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Graph>> Capture(std::function<absl::Status()> work,
                                                 Stream /*stream*/) override {
    return std::make_unique<HostGraph>(std::move(work));
  }

 private:
  DeviceInfo info_ = {
      .name = ReadField("/proc/cpuinfo", "model name").value_or("host"),
      .memory_bytes = std::min(PagesToBytes(sysconf(_SC_PHYS_PAGES)), ContainerLimitBytes()),
      .processors = UsableProcessors(),
  };
};

}  // namespace

std::unique_ptr<Device> OpenHostDevice() { return std::make_unique<HostDevice>(); }

}  // namespace quire
