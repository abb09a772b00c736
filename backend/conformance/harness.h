// The backend under test, and memory on its device.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "quire/registry.h"

namespace quire::conformance {

// Bytes of this value are NaN in every element type, and -1 as an index.
inline constexpr std::byte kPoison{0xFF};

// Ends a case as failed.
template <typename... Args>
absl::Status Failure(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InternalError(absl::StrFormat(format, args...));
}

// Ends a case that this machine cannot run.
inline absl::Status Skip(const std::string& reason) { return absl::CancelledError(reason); }
inline bool IsSkip(const absl::Status& status) { return absl::IsCancelled(status); }

// OK if `status` refuses an argument and its message contains `word`.
absl::Status ExpectRefusal(const absl::Status& status, const std::string& word);

class Harness {
 public:
  Harness(std::string name, const BackendOptions& options)
      : name_(std::move(name)), options_(options) {}

  // Does nothing if it is open already. The calls below need it to be.
  absl::Status Open();
  void Close();

  AttentionBackend& backend() const { return *backend_; }
  Device& device() const { return backend_->device(); }
  bool on_host() const { return device().info().kind == DeviceKind::kHost; }
  Stream stream() const { return stream_->get(); }
  absl::Status Synchronize() const;

  // The same backend, made to cut each sequence into `kv_splits` parts unless that is 0.
  absl::StatusOr<AttentionBackend*> WithSplits(int kv_splits);

  // The same backend on the next device, not yet open.
  Harness OnNextDevice() const;

 private:
  std::string name_;
  BackendOptions options_;
  std::unique_ptr<AttentionBackend> backend_;
  std::map<int, std::unique_ptr<AttentionBackend>> split_backends_;
  std::unique_ptr<OwnedStream> stream_;
};

// One allocation per tensor, so that a memory checker sees every overrun. The first error is kept
// for Finish, and later calls do nothing.
class DeviceMemory {
 public:
  explicit DeviceMemory(const Harness& harness) : harness_(&harness) {}
  ~DeviceMemory() { harness_->Synchronize().IgnoreError(); }

  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  std::byte* Allocate(size_t bytes);

  template <typename Element>
  Element* Upload(const std::vector<Element>& elements) {
    std::byte* data = Allocate(elements.size() * sizeof(Element));
    Write(data, std::as_bytes(std::span(elements)));
    return reinterpret_cast<Element*>(data);
  }

  IndexArray UploadIndices(const std::vector<int64_t>& indices, bool as_int64);

  // These two wait for the stream.
  void Write(std::byte* destination, std::span<const std::byte> source);
  std::vector<std::byte> Read(const void* source, size_t bytes);

  void Poison(void* destination, size_t bytes, std::byte poison = kPoison);

  // Makes later allocations return the earlier addresses again, in order, as a graph needs.
  void Rewind() { next_ = 0; }

  // Waits for the stream.
  absl::Status Finish();

 private:
  struct Allocation {
    Buffer buffer;
    size_t bytes;
  };

  const Harness* harness_;
  std::vector<Allocation> allocations_;
  size_t next_ = 0;
  absl::Status status_;
};

}  // namespace quire::conformance
