#include "cli/info_command.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "cli/version.h"
#include "quire/registry.h"
#include "util/status_macros.h"

namespace quire {
namespace {

std::string Describe(const DeviceInfo& device) {
  const std::string common =
      absl::StrFormat("%s, %.1f GiB", device.name, device.memory_bytes / 0x1p30);
  if (device.kind == DeviceKind::kHost) {
    return absl::StrFormat("%s, %d hardware threads", common, device.processors);
  }
  return absl::StrFormat("device %d: %s, sm_%d, %d SMs, %d KiB of shared memory per block",
                         device.index, common, device.compute_capability, device.processors,
                         device.shared_bytes_per_block >> 10);
}

class InfoCommand final : public Command {
 public:
  void DeclareFlags(Flags& flags) override {
    flags.Number("--device", options_.device, 0, "Which GPU");
  }

  absl::Status Run(const Flags&) override {
    std::cout << "quire " << kProgramVersion << " (" << kProgramCommit << ")\n";
    for (const std::string& name : BackendNames()) {
      const auto backend = CreateBackend(name, name == "cuda" ? options_ : BackendOptions{});
      std::cout << absl::StrFormat(
          "%-10s %s\n", name,
          backend.ok() ? Describe((*backend)->device().info())
                       : absl::StrFormat("unavailable: %s", backend.status().message()));
    }
    QUIRE_ASSIGN_OR_RETURN(const auto chosen, CreateBackend("auto", options_));
    std::cout << "auto       chooses " << chosen->name() << "\n";
    return absl::OkStatus();
  }

 private:
  BackendOptions options_;
};

}  // namespace

std::unique_ptr<Command> MakeInfoCommand() { return std::make_unique<InfoCommand>(); }

}  // namespace quire
