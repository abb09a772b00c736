#include "bench/harness/device_peaks.h"

#include <memory>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "bench/harness/host_probes.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Long enough to hide the launch, and too short for the device to throttle.
constexpr double kMatrixProbeUs = 500;

}  // namespace

absl::StatusOr<DevicePeaks> MeasurePeaks(Device& device, int threads, size_t read_bytes,
                                         const TimingMethod& method) {
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<OwnedStream> owned_stream, device.CreateStream());
  const Stream stream = owned_stream->get();
  QUIRE_ASSIGN_OR_RETURN(const Buffer data, device.Allocate(read_bytes));
  const absl::Cleanup drain = [&] { device.Synchronize(stream).IgnoreError(); };
  QUIRE_RETURN_IF_ERROR(device.Fill(data.get(), 0x5A, read_bytes, stream));
  std::optional<cpu::ThreadPool> host;
  if (device.info().kind == DeviceKind::kHost) {
    host.emplace(threads > 0 ? threads : device.info().processors);
  }
  const auto read = [&](int) {
    if (!host) return device.ReadProbe(data.get(), read_bytes, stream);
    ReadOnHost(*host, data.get(), read_bytes);
    return absl::OkStatus();
  };
  QUIRE_RETURN_IF_ERROR(read(0));  // Whatever a first call sets up must stay out of the graph.
  QUIRE_ASSIGN_OR_RETURN(const double read_us, TimeCalls(device, stream, 1, read, method));

  int rounds = 1;
  double flops = 0;
  const auto multiply = [&](int) -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(
        flops, host ? MultiplyOnHost(*host, rounds) : device.MatrixProbe(rounds, stream));
    return absl::OkStatus();
  };
  QUIRE_RETURN_IF_ERROR(multiply(0));
  for (double us = 0; us < kMatrixProbeUs && rounds < 1 << 28;) {
    rounds *= 4;
    QUIRE_ASSIGN_OR_RETURN(us,
                           TimeCalls(device, stream, 1, multiply, {.rounds = 1, .graph_us = 0}));
  }
  QUIRE_ASSIGN_OR_RETURN(const double matrix_us, TimeCalls(device, stream, 1, multiply, method));
  return DevicePeaks{.gb_per_s = read_bytes / read_us / 1e3,
                     .tflop_per_s = flops / matrix_us / 1e6};
}

}  // namespace quire
