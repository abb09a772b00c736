#include "server/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Keeps clients away from the shared memory of other programs that the server's user runs.
constexpr char kNamePrefix[] = "/quire-";
constexpr size_t kMaxNameBytes = 255;
constexpr uint64_t kSliceAlignment = 16;

std::string LastError() { return std::generic_category().message(errno); }

absl::Status Shrunk(const std::string& field) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is in a region that has shrunk since it was registered; register it again", field));
}

absl::Status SmallerThanClaimed(uint64_t claimed, uint64_t actual) {
  return absl::InvalidArgumentError(
      absl::StrFormat("size is %d, but the object has only %d bytes", claimed, actual));
}

// Repeats pread or pwrite, which may stop early.
template <typename Byte, typename SystemCall>
absl::Status MoveAll(SystemCall move, int file, uint64_t offset, Byte* memory, size_t bytes,
                     const std::string& field) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved =
        move(file, memory + done, bytes - done, static_cast<off_t>(offset + done));
    if (moved == 0) return Shrunk(field);
    if (moved < 0 && errno != EINTR) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("%s: %s; check that /dev/shm has room", field, LastError()));
    }
    if (moved > 0) done += moved;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Region>> OpenSharedMemory(const std::string& name,
                                                               uint64_t size) {
  const std::string shown = absl::CHexEscape(name.substr(0, kMaxNameBytes));
  if (!name.starts_with(kNamePrefix) || name.size() > kMaxNameBytes ||
      name.find('/', 1) != std::string::npos || name.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "shared_memory_name is \"%s\", but must start with \"%s\", have no other slash and be at "
        "most %d bytes long",
        shown, kNamePrefix, kMaxNameBytes));
  }
  const int file = shm_open(name.c_str(), O_RDWR | O_NONBLOCK, 0);
  if (file < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("shared_memory_name \"%s\" cannot be opened: %s; the client must share "
                        "/dev/shm and a user with the server",
                        shown, LastError()));
  }
  auto region = std::make_shared<const Region>(file, size);
  struct stat object = {};
  const uint64_t actual = fstat(file, &object) == 0 && S_ISREG(object.st_mode) ? object.st_size : 0;
  if (size > actual) return SmallerThanClaimed(size, actual);
  return region;
}

absl::StatusOr<std::shared_ptr<const Region>> OpenCudaIpc(Device& device, const std::string& handle,
                                                          uint64_t size) {
  absl::StatusOr<Device::Mapping> mapping = device.Import(handle);
  if (absl::IsDataLoss(mapping.status())) return mapping.status();
  if (!mapping.ok()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cuda_ipc_handle cannot be opened: %s; it must come from another process "
                        "that uses the server's GPU",
                        mapping.status().message()));
  }
  if (size > mapping->bytes) return SmallerThanClaimed(size, mapping->bytes);
  return std::make_shared<const Region>(std::move(mapping->memory), size);
}

absl::Status TurnedOff(const char* kind, const char* flag) {
  return absl::FailedPreconditionError(
      absl::StrFormat("this server takes no %s regions; start it with %s", kind, flag));
}

}  // namespace

Region::~Region() {
  if (file_ >= 0) close(file_);
}

absl::Status Region::CheckHolds(uint64_t offset, size_t bytes, const std::string& field) const {
  struct stat object = {};
  const bool holds =
      fstat(file_, &object) == 0 && offset + bytes <= static_cast<uint64_t>(object.st_size);
  return holds ? absl::OkStatus() : Shrunk(field);
}

absl::Status Region::Read(uint64_t offset, std::byte* to, size_t bytes,
                          const std::string& field) const {
  return MoveAll(pread, file_, offset, to, bytes, field);
}

absl::Status Region::Write(uint64_t offset, const std::byte* from, size_t bytes,
                           const std::string& field) const {
  QUIRE_RETURN_IF_ERROR(CheckHolds(offset, bytes, field));  // pwrite would grow the object again.
  return MoveAll(pwrite, file_, offset, from, bytes, field);
}

absl::Status RegionTable::Register(const v1::RegisterRegion& request) {
  if (regions_.contains(request.region())) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "region %d is registered; unregister it or choose another number", request.region()));
  }
  if (std::ssize(regions_) >= max_regions_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this session has %d regions, which is max_session_regions; unregister one", max_regions_));
  }
  if (request.size() == 0) return absl::InvalidArgumentError("size is 0; give the region's bytes");
  QUIRE_ASSIGN_OR_RETURN(regions_[request.region()], Open(request));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Region>> RegionTable::Open(
    const v1::RegisterRegion& request) const {
  switch (request.source_case()) {
    case v1::RegisterRegion::kSharedMemoryName:
      if (!allowed_.shared_memory) return TurnedOff("shared-memory", "--allow-shm");
      return OpenSharedMemory(request.shared_memory_name(), request.size());
    case v1::RegisterRegion::kCudaIpcHandle:
      if (!allowed_.cuda_ipc) return TurnedOff("CUDA IPC", "--allow-cuda-ipc");
      return OpenCudaIpc(device_, request.cuda_ipc_handle(), request.size());
    default:
      return absl::InvalidArgumentError("set shared_memory_name or cuda_ipc_handle");
  }
}

absl::Status RegionTable::Unregister(uint64_t region) {
  if (regions_.erase(region) == 1) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrFormat("region %d is not registered in this session", region));
}

absl::StatusOr<std::shared_ptr<const Region>> RegionTable::Find(const v1::RegionSlice& slice,
                                                                const std::string& field) const {
  const auto found = regions_.find(slice.region());
  if (found == regions_.end()) {
    return absl::NotFoundError(absl::StrFormat(
        "%s.region is %d, which is not registered in this session", field, slice.region()));
  }
  const uint64_t size = found->second->size();
  if (slice.offset() > size || slice.size() > size - slice.offset()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s.offset is %d and its size is %d, but region %d has only %d bytes",
                        field, slice.offset(), slice.size(), slice.region(), size));
  }
  if (slice.offset() % kSliceAlignment != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s.offset is %d, but must be a multiple of %d", field, slice.offset(), kSliceAlignment));
  }
  return found->second;
}

}  // namespace quire
