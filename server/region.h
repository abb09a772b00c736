// Memory that a client on the same host lends to its session.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/device.h"
#include "quire/v1/attention.pb.h"
#include "server/service_options.h"

namespace quire {

// POSIX shared memory or CUDA IPC memory. Immutable, and so thread-safe.
//
// Shared memory is read and written with system calls and never mapped: its owner can shrink it at
// any moment, and a mapping would then kill the server with SIGBUS.
class Region {
 public:
  Region(int file, uint64_t size) : file_(file), size_(size) {}
  Region(Buffer memory, uint64_t size) : memory_(std::move(memory)), size_(size) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  uint64_t size() const { return size_; }

  // Where kernels reach the region, or null for shared memory, which needs the calls below.
  std::byte* device_memory() const { return memory_.get(); }

  // Each gives InvalidArgument, naming `field`, if the object no longer has those bytes.
  absl::Status CheckHolds(uint64_t offset, size_t bytes, const std::string& field) const;
  absl::Status Read(uint64_t offset, std::byte* to, size_t bytes, const std::string& field) const;
  absl::Status Write(uint64_t offset, const std::byte* from, size_t bytes,
                     const std::string& field) const;

 private:
  const int file_ = -1;
  const Buffer memory_ = nullptr;
  const uint64_t size_;
};

// One session's regions, by the numbers that its client gave them. Not thread-safe.
class RegionTable {
 public:
  RegionTable(Device& device, RegionKinds allowed, int32_t max_regions)
      : device_(device), allowed_(allowed), max_regions_(max_regions) {}

  absl::Status Register(const v1::RegisterRegion& request);

  // The region lives on for as long as a call holds the result of Find.
  absl::Status Unregister(uint64_t region);

  // The region that holds all of `slice`. Errors name `field`.
  absl::StatusOr<std::shared_ptr<const Region>> Find(const v1::RegionSlice& slice,
                                                     const std::string& field) const;

 private:
  absl::StatusOr<std::shared_ptr<const Region>> Open(const v1::RegisterRegion& request) const;

  Device& device_;
  const RegionKinds allowed_;
  const int32_t max_regions_;
  std::map<uint64_t, std::shared_ptr<const Region>> regions_;
};

}  // namespace quire
