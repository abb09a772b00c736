// Parses a command line and runs the subcommand that it names.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/command.h"

namespace quire {

inline constexpr int kUsageExitCode = 2;

struct Subcommand {
  std::string name;
  std::string summary;
  std::unique_ptr<Command> command;
};

struct Program {
  std::string summary;
  std::string version;
  std::vector<Subcommand> subcommands;
};

// Returns the exit code: 0, 1 if the command failed, or kUsageExitCode.
int RunProgram(const Program& program, int argc, const char* const* argv);

}  // namespace quire
