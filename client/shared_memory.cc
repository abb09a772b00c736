#include "client/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "util/status_macros.h"

namespace quire {
namespace {

absl::Status NoRoom(size_t bytes, int error) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("cannot get %d bytes of shared memory: %s; check that /dev/shm has room",
                      bytes, std::generic_category().message(error)));
}

}  // namespace

absl::StatusOr<Buffer> CreateSharedRegion(ClientSession& session, uint64_t region, size_t bytes) {
  if (bytes == 0) return absl::InvalidArgumentError("bytes is 0; a region needs at least 1");
  std::random_device random;
  const std::string name =
      absl::StrFormat("/quire-%08x%08x%08x%08x", random(), random(), random(), random());
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (file < 0) return NoRoom(bytes, errno);
  const absl::Cleanup remove = [&] {
    close(file);
    shm_unlink(name.c_str());
  };
  // Unlike ftruncate, this takes the pages now, so that a full /dev/shm is no SIGBUS later.
  if (const int error = posix_fallocate(file, 0, static_cast<off_t>(bytes)); error != 0) {
    return NoRoom(bytes, error);
  }
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return NoRoom(bytes, errno);
  Buffer buffer(static_cast<std::byte*>(memory), [bytes](std::byte* data) { munmap(data, bytes); });
  QUIRE_RETURN_IF_ERROR(session.Wait(session.RegisterSharedMemory(region, name, bytes)).status());
  return buffer;
}

}  // namespace quire
