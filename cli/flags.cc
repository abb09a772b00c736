// All use of CLI11: the Flags of command.h and the dispatch of program.h.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>
#include <map>
#include <new>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cli/command.h"
#include "cli/program.h"
#include "util/printable.h"

namespace quire {
namespace {

// Also rewrites the number in plain decimal, because CLI11 would read 010 as 8.
template <typename Value>
CLI::Validator AtLeast(Value min) {
  const auto check = [min](std::string& text) -> std::string {
    Value value = 0;
    if constexpr (std::is_integral_v<Value>) {
      if (absl::SimpleAtoi(text, &value) && value >= min) {
        text = absl::StrCat(value);
        return "";
      }
      return absl::StrCat(text, " is not a whole number from ", min, " to ",
                          std::numeric_limits<Value>::max());
    } else {
      if (absl::SimpleAtod(text, &value) && std::isfinite(value) && value >= min) return "";
      return absl::StrCat(text, " is not a number of ", min, " or more");
    }
  };
  return {check, ""};
}

template <typename Value>
void AddNumber(CLI::App& app, const std::string& name, Value& value, Value min,
               const std::string& help) {
  CLI::Option* option = app.add_option(name, value, help)->transform(AtLeast(min));
  option->type_name(std::is_integral_v<Value> ? "N" : "X");
  if (value != 0) option->capture_default_str();
}

// CLI11's own sizes take no fractions, and read a negative number as a huge one.
std::optional<uint64_t> ParseBytes(const std::string& text) {
  static const std::map<std::string, double> kUnits = {
      {"", 1},         {"b", 1},        {"kb", 1e3},     {"mb", 1e6},    {"gb", 1e9},
      {"tb", 1e12},    {"k", 0x1p10},   {"m", 0x1p20},   {"g", 0x1p30},  {"t", 0x1p40},
      {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const size_t digits = std::min(text.find_first_not_of("0123456789. "), text.size());
  const auto unit = kUnits.find(absl::AsciiStrToLower(text.substr(digits)));
  double number = 0;
  if (unit == kUnits.end() || !absl::SimpleAtod(text.substr(0, digits), &number)) return {};
  if (number * unit->second >= 0x1p63) return {};
  return number * unit->second;
}

// Returns the complaint, if there is one.
std::string RewriteAsBytes(std::string& text) {
  const std::optional<uint64_t> bytes = ParseBytes(text);
  if (!bytes) return text + " is not a size such as 4096, 512MiB or 1.5GB";
  text = absl::StrCat(*bytes);
  return "";
}

// An unset shell variable must not pass for a flag that was left out.
absl::Status RunUnlessAValueIsEmpty(Command& command, CLI::App& app) {
  for (const CLI::Option* option : app.parse_order()) {
    if (std::ranges::any_of(option->results(), &std::string::empty)) {
      return absl::InvalidArgumentError(
          absl::StrCat(option->get_name(), " is empty; give it a value, or leave it out"));
    }
  }
  try {
    return command.Run(Flags(app));
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the host is out of memory; ask for less, or allow more");
  }
}

}  // namespace

void Flags::Switch(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value, help);
}

void Flags::Text(const std::string& name, const std::string& placeholder, std::string& value,
                 const std::string& help) {
  app_.add_option(name, value, help)->type_name(placeholder)->capture_default_str();
}

void Flags::Texts(const std::string& name, const std::string& placeholder,
                  std::vector<std::string>& values, const std::string& help) {
  app_.add_option(name, values, help)->type_name(placeholder)->delimiter(',');
}

void Flags::Choice(const std::string& name, std::string& value,
                   const std::vector<std::string>& choices, const std::string& help) {
  app_.add_option(name, value, help)
      ->transform(CLI::IsMember(choices, CLI::ignore_case))
      ->type_name("")
      ->capture_default_str();
}

void Flags::Number(const std::string& name, int32_t& value, int32_t min, const std::string& help) {
  AddNumber(app_, name, value, min, help);
}

void Flags::Number(const std::string& name, int64_t& value, int64_t min, const std::string& help) {
  AddNumber(app_, name, value, min, help);
}

void Flags::Number(const std::string& name, double& value, double min, const std::string& help) {
  AddNumber(app_, name, value, min, help);
}

void Flags::Numbers(const std::string& name, std::vector<int32_t>& values, int32_t min,
                    const std::string& help) {
  CLI::Option* option = app_.add_option(name, values, help);
  option->transform(AtLeast(min))->type_name("N")->delimiter(',');
  if (!values.empty()) option->capture_default_str();
}

void Flags::Bytes(const std::string& name, uint64_t& value, const std::string& help) {
  CLI::Option* option = app_.add_option(name, value, help)->type_name("SIZE");
  option->transform(CLI::Validator(RewriteAsBytes, ""));
  if (value != 0) option->capture_default_str();
}

void Flags::ByteList(const std::string& name, std::vector<uint64_t>& values,
                     const std::string& help) {
  app_.remove_option(app_.get_option_no_throw(name));
  CLI::Option* option = app_.add_option(name, values, help)->type_name("SIZE")->delimiter(',');
  option->transform(CLI::Validator(RewriteAsBytes, ""));
}

void Flags::TakeLast(const std::string& name) { app_.get_option(name)->take_last(); }

void Flags::AtMostOneOf(const std::vector<std::string>& names) {
  for (size_t i = 0; i < names.size(); ++i) {
    for (size_t j = 0; j < i; ++j) app_.get_option(names[i])->excludes(names[j]);
  }
}

bool Flags::Given(const std::string& name) const { return app_.count(name) > 0; }

int RunProgram(const Program& program, int argc, const char* const* argv) {
  CLI::App app(program.summary, "quire");
  app.set_version_flag("--version", program.version);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  for (const Subcommand& subcommand : program.subcommands) {
    Flags flags(*app.add_subcommand(subcommand.name, subcommand.summary));
    subcommand.command->DeclareFlags(flags);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    std::cerr << "quire: " << Printable(error.what()) << "\nRun with --help for the usage.\n";
    return kUsageExitCode;
  }
  for (const Subcommand& subcommand : program.subcommands) {
    if (!app.got_subcommand(subcommand.name)) continue;
    const absl::Status status =
        RunUnlessAValueIsEmpty(*subcommand.command, *app.get_subcommand(subcommand.name));
    if (status.ok()) return 0;
    std::cerr << "quire " << subcommand.name << ": " << status.message() << "\n";
    return 1;
  }
  std::cerr << app.help();
  return kUsageExitCode;
}

}  // namespace quire
