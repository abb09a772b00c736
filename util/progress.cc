#include "util/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "util/printable.h"

namespace quire {
namespace {

constexpr int kCells = 24;
constexpr char kEraseLine[] = "\r\033[K";

int Columns(std::FILE* terminal) {
  winsize size = {};
  return ioctl(fileno(terminal), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string Gauge(int64_t done, int64_t total) {
  if (total <= 0) return std::to_string(done);
  const int64_t filled = std::clamp<int64_t>(done, 0, total) * kCells / total;
  return absl::StrFormat("[%-*s] %d/%d", kCells, std::string(filled, '#'), done, total);
}

}  // namespace

ProgressBar::ProgressBar(std::string label, int64_t total, std::FILE* terminal)
    : label_(std::move(label)),
      total_(total),
      terminal_(isatty(fileno(terminal)) ? terminal : nullptr) {}

void ProgressBar::Update(int64_t done, std::string_view detail) {
  if (terminal_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (visible_ && now - drawn_ < std::chrono::milliseconds(100)) return;
  const std::string line =
      absl::StrFormat("%s %s %.0fs %s", label_, Gauge(done, total_),
                      std::chrono::duration<double>(now - started_).count(), Printable(detail));
  // A line that wrapped could not be erased.
  absl::FPrintF(terminal_, "%s%.*s", kEraseLine, Columns(terminal_) - 1, line);
  std::fflush(terminal_);
  visible_ = true;
  drawn_ = now;
}

void ProgressBar::Clear() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(visible_, false)) return;
  std::fputs(kEraseLine, terminal_);
  std::fflush(terminal_);
}

}  // namespace quire
