// A `quire serve` that lives as long as its parent needs it.

#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quire::load {

// The child writes to this process's standard error. It ends when this object is destroyed, or
// when the thread that started it dies. A terminal's Ctrl-C does not reach it.
class ChildServer {
 public:
  // Runs `command` and waits for it to print `listening on HOST:PORT`.
  static absl::StatusOr<std::unique_ptr<ChildServer>> Start(std::vector<std::string> command);

  ChildServer(const ChildServer&) = delete;
  ChildServer& operator=(const ChildServer&) = delete;
  ~ChildServer();

  const std::string& address() const { return address_; }

 private:
  ChildServer(pid_t process, int output) : process_(process), output_(output) {}

  const pid_t process_;
  const int output_;  // Stays open, so that a later line does not kill the child with SIGPIPE.
  std::string address_;
};

}  // namespace quire::load
