#include "server/unix_socket.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <string>
#include <thread>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "util/printable.h"

namespace quire {
namespace {

// Gives up after a second: a server needs far less, and other programs lock folders for longer.
void Lock(int folder) {
  for (int tries = 100; tries > 0; --tries) {
    if (flock(folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

bool InUse(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_socket(path, ignored)) return false;
  sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = {}};
  path.native().copy(name.sun_path, sizeof(name.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  // A full backlog, another kind of socket and another user's all fail in other ways than this.
  const bool abandoned = connect(probe, reinterpret_cast<sockaddr*>(&name), sizeof(name)) != 0 &&
                         errno == ECONNREFUSED;
  close(probe);
  return !abandoned;
}

}  // namespace

absl::StatusOr<std::unique_ptr<UnixSocketClaim>> UnixSocketClaim::Take(const Address& address) {
  if (address.port >= 0) return nullptr;
  const std::filesystem::path path = address.host.substr(address.host.find(':') + 1);
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  auto claim = absl::WrapUnique(
      new UnixSocketClaim(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)));
  Lock(claim->folder_);
  if (!InUse(path)) return claim;
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", Printable(address.host),
                   ": another process listens there; stop it or choose another path"));
}

UnixSocketClaim::~UnixSocketClaim() {
  if (folder_ >= 0) close(folder_);
}

}  // namespace quire
