// What a subcommand of `quire` implements. Only flags.cc includes CLI11, which is slow to compile.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace CLI {
class App;
}  // namespace CLI

namespace quire {

// Binds a command's flags, named as "--page-size", to variables that outlive the parse. A
// variable's value beforehand is the default, which --help shows unless it is zero or empty.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void Switch(const std::string& name, bool& value, const std::string& help);
  // `placeholder` stands for the value in --help, as in "FILE".
  void Text(const std::string& name, const std::string& placeholder, std::string& value,
            const std::string& help);
  // May be repeated, and takes values separated by commas.
  void Texts(const std::string& name, const std::string& placeholder,
             std::vector<std::string>& values, const std::string& help);
  void Choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
              const std::string& help);

  // A number that is given must be at least `min`. The default need not be.
  void Number(const std::string& name, int32_t& value, int32_t min, const std::string& help);
  void Number(const std::string& name, int64_t& value, int64_t min, const std::string& help);
  void Number(const std::string& name, double& value, double min, const std::string& help);
  void Numbers(const std::string& name, std::vector<int32_t>& values, int32_t min,
               const std::string& help);
  // A size such as 4096, 64KiB or 8GiB. KB, MB and GB are powers of 1000.
  void Bytes(const std::string& name, uint64_t& value, const std::string& help);
  // Such sizes, separated by commas. It takes the place of a flag of that name.
  void ByteList(const std::string& name, std::vector<uint64_t>& values, const std::string& help);

  // Lets a command line repeat `name`, so that its last value overrides a container's entry point.
  void TakeLast(const std::string& name);

  // Refuses a command line that gives more than one of `names`, which have been bound.
  void AtMostOneOf(const std::vector<std::string>& names);

  // After the parse: whether the command line gave this flag.
  bool Given(const std::string& name) const;

 private:
  CLI::App& app_;
};

class Command {
 public:
  virtual ~Command() = default;

  virtual void DeclareFlags(Flags& flags) = 0;

  // On failure the program prints the status's message to standard error and exits with 1.
  virtual absl::Status Run(const Flags& flags) = 0;
};

}  // namespace quire
