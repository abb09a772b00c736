#include "bench/load/child_server.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <optional>
#include <string_view>

#include "absl/memory/memory.h"
#include "absl/status/status.h"

namespace quire::load {
namespace {

// Nothing at the end of the file.
std::optional<std::string> ReadLine(int file) {
  std::string line;
  for (char letter = 0; TEMP_FAILURE_RETRY(read(file, &letter, 1)) == 1; line += letter) {
    if (letter == '\n') return line;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChildServer>> ChildServer::Start(std::vector<std::string> command) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t index = 0; index < command.size(); ++index) arguments[index] = command[index].data();
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");

  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    // posix_spawn cannot ask for a signal at the parent's death.
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent && setsid() >= 0 &&
        dup2(ends[1], STDOUT_FILENO) >= 0) {
      execv(arguments[0], arguments.data());
    }
    _exit(1);
  }
  const int error = errno;
  close(ends[1]);
  if (child < 0) {
    close(ends[0]);
    return absl::ErrnoToStatus(error, "cannot start a server");
  }

  auto server = absl::WrapUnique(new ChildServer(child, ends[0]));
  constexpr std::string_view kReady = "listening on ";
  while (const std::optional<std::string> line = ReadLine(ends[0])) {
    if (!line->starts_with(kReady)) continue;
    server->address_ = line->substr(kReady.size());
    return server;
  }
  return absl::UnavailableError("the server ended before it was ready");
}

ChildServer::~ChildServer() {
  kill(process_, SIGTERM);
  TEMP_FAILURE_RETRY(waitpid(process_, nullptr, 0));
  close(output_);
}

}  // namespace quire::load
