#include "bench/harness/isolation.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "absl/strings/str_cat.h"

namespace quire {
namespace {

// One end of the pipe from a child. Both ends run the same program, so values travel as they lie in
// memory, and one list of fields serves both.
class Channel {
 public:
  enum class Direction : uint8_t { kSend, kReceive };

  Channel(int descriptor, Direction direction)
      : sends_(direction == Direction::kSend), file_(fdopen(descriptor, sends_ ? "w" : "r")) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { std::fclose(file_); }

  // Sends `values`, or overwrites them. False if the other end has gone.
  template <typename... Values>
  bool Transfer(Values&... values) {
    return (TransferOne(values) && ...) && (!sends_ || std::fflush(file_) == 0);
  }

  bool Transfer(CaseResult& result) {
    return Transfer(result.skipped, result.failed, result.us, result.schedule_us, result.gb_per_s,
                    result.tflop_per_s, result.workspace_bytes, result.kernel, result.check);
  }

 private:
  bool TransferBytes(void* data, size_t size) {
    return size == (sends_ ? std::fwrite(data, 1, size, file_) : std::fread(data, 1, size, file_));
  }

  template <typename Value>
  bool TransferOne(Value& value) {
    static_assert(std::is_trivially_copyable_v<Value>);
    return TransferBytes(&value, sizeof value);
  }

  bool TransferOne(std::string& text) {
    size_t size = text.size();
    if (!TransferOne(size)) return false;
    text.resize(size);
    return TransferBytes(text.data(), size);
  }

  const bool sends_;
  std::FILE* const file_;
};

// A child's first message.
struct Opening {
  std::string error;
  std::string backend;
  std::string device;

  bool Transfer(Channel& channel) { return channel.Transfer(error, backend, device); }
};

void RunChild(const IsolatedRun& run, std::span<const Workload> cases, Channel& parent) {
  const auto backend = run.open_backend();
  if (!backend.ok()) {
    Opening{.error = std::string(backend.status().message())}.Transfer(parent);
    return;
  }
  Device& device = (*backend)->device();
  Opening{.backend = std::string((*backend)->name()), .device = device.info().name}.Transfer(
      parent);
  CaseRunner runner(**backend, run.options);
  for (const Workload& workload : cases) {
    alarm(run.timeout.count());
    CaseResult result = runner.Run(workload);
    const bool device_lost = !result.measured() && !device.Synchronize({}).ok();
    alarm(0);
    if (!parent.Transfer(result) || device_lost) return;
  }
}

// Why a child that ended with `wait_status` did not finish its case; empty if it left by choice.
std::string CauseOfDeath(int wait_status, std::chrono::seconds timeout) {
  if (WIFEXITED(wait_status)) {
    const int code = WEXITSTATUS(wait_status);
    return code == 0 ? "" : absl::StrCat("the process exited with status ", code);
  }
  if (WTERMSIG(wait_status) == SIGALRM) {
    return absl::StrCat("still running after ", timeout.count(), " s; see --timeout");
  }
  return absl::StrCat("the process crashed: ", strsignal(WTERMSIG(wait_status)));
}

// Runs one child for as long as it lasts, and drops the cases that it settled from `cases`.
absl::Status RunSome(const IsolatedRun& run, bool first, std::span<const Workload>& cases) {
  int ends[2];
  if (pipe(ends) != 0) return absl::ErrnoToStatus(errno, "cannot create a pipe");
  Channel from_child(ends[0], Channel::Direction::kReceive);
  std::fflush(nullptr);  // Or the child would print what is buffered once more.
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Channel to_parent(ends[1], Channel::Direction::kSend);
    RunChild(run, cases, to_parent);
    std::exit(0);  // Not _exit: profilers write their reports in exit handlers.
  }
  absl::Status forked =
      child < 0 ? absl::ErrnoToStatus(errno, "cannot start a process") : absl::OkStatus();
  close(ends[1]);
  if (!forked.ok()) return forked;

  Opening opening;
  const bool opened = opening.Transfer(from_child) && opening.error.empty();
  if (opened && first) run.observer.on_open(opening.backend, opening.device);
  const size_t count = cases.size();
  for (; opened && !cases.empty(); cases = cases.subspan(1)) {
    CaseResult result = ResultFor(cases.front());
    if (!from_child.Transfer(result)) break;
    run.observer.on_result(std::move(result));
  }

  int wait_status = 0;
  waitpid(child, &wait_status, 0);
  const std::string cause = CauseOfDeath(wait_status, run.timeout);
  if (!opened) return absl::UnavailableError(opening.error.empty() ? cause : opening.error);
  if (!cases.empty() && (!cause.empty() || cases.size() == count)) {
    CaseResult result = ResultFor(cases.front());
    result.failed = cause.empty() ? "the process ended early" : cause;
    run.observer.on_result(std::move(result));
    cases = cases.subspan(1);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunIsolated(const IsolatedRun& run, std::span<const Workload> cases) {
  absl::Status status;
  for (bool first = true; status.ok() && !cases.empty(); first = false) {
    status = RunSome(run, first, cases);
  }
  return status;
}

}  // namespace quire
