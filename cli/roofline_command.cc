#include "cli/roofline_command.h"

#include "bench/harness/roofline.h"
#include "cli/study_flags.h"
#include "util/progress.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

// A sweep has over a hundred points, and its knees do not need the last percent of precision.
constexpr int kRounds = 5;

class RooflineCommand final : public Command {
 public:
  void DeclareFlags(Flags& flags) override {
    flags.Numbers("--mha-heads", mha_heads_, 0, "Head counts of MHA, each of 128; 0 for no MHA");
    flags.Numbers("--mla-heads", mla_heads_, 0, "Head counts of absorbed MLA; 0 for no MLA");
    flags.Numbers("--lengths", sweep_.lengths, 1, "KV lengths");
    flags.Numbers("--blocks", sweep_.blocks, 1,
                  "Query tokens; extended until the knee is bracketed");
    study_.Declare(flags);
  }

  absl::Status Run(const Flags& flags) override {
    if (study_.run.quick) {
      if (!flags.Given("--mha-heads")) mha_heads_ = {8};
      if (!flags.Given("--mla-heads")) mla_heads_ = {16};
      if (!flags.Given("--lengths")) sweep_.lengths = {256, 1024};
      if (!flags.Given("--blocks")) sweep_.blocks = {1, 2, 4};
    } else {
      study_.run.rounds = kRounds;
    }
    for (const bool latent : {false, true}) {
      for (const int32_t heads : latent ? mla_heads_ : mha_heads_) {
        if (heads > 0) sweep_.shapes.push_back({.latent = latent, .heads = heads});
      }
    }
    if (sweep_.shapes.empty()) {
      return absl::InvalidArgumentError("--mha-heads and --mla-heads are both 0; give one a count");
    }
    QUIRE_RETURN_IF_ERROR(study_.Check());
    QUIRE_ASSIGN_OR_RETURN(const auto backend, study_.OpenBackend());
    Device& device = backend->device();
    const RunInfo run = study_.Describe(std::string(backend->name()), device.info().name);
    study_.Text() << "backend " << run.backend << " on " << run.device << "\n" << std::flush;

    const size_t read_bytes = size_t{study_.run.quick ? 256U : 1024U} << 20;
    QUIRE_ASSIGN_OR_RETURN(const DevicePeaks peaks,
                           MeasurePeaks(device, study_.backend_options.threads, read_bytes,
                                        MethodFor(study_.run, device.info())));
    const Roofline roofline = Sweep(*backend, peaks);
    study_.Text() << FormatRoofline(roofline) << std::flush;
    if (!study_.json_path.empty()) {
      QUIRE_RETURN_IF_ERROR(WriteTextFile(study_.json_path, RooflineJson(run, roofline)));
    }
    if (faulty_) return absl::InternalError("some points failed or gave wrong results");
    return measured_ ? absl::OkStatus() : absl::FailedPreconditionError("every point was skipped");
  }

 private:
  Roofline Sweep(AttentionBackend& backend, const DevicePeaks& peaks) {
    CaseRunner runner(backend, study_.run);
    // How far a curve extends is not known ahead, so progress counts curves.
    ProgressBar progress("roofline", std::ssize(sweep_.shapes) * std::ssize(sweep_.lengths));
    return SweepRoofline(sweep_, peaks, [&](const Workload& point, int curve) {
      progress.Update(curve, point.name);
      CaseResult result = runner.Run(point);
      faulty_ |= result.faulty();
      measured_ |= result.measured();
      return result;
    });
  }

  std::vector<int32_t> mha_heads_ = {128};
  std::vector<int32_t> mla_heads_ = {128, 16};
  RooflineSweep sweep_ = {.lengths = {512, 2048, 8192, 32768}, .blocks = {1, 2, 4, 8, 16, 32, 64}};
  StudyFlags study_;
  bool faulty_ = false;
  bool measured_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeRooflineCommand() { return std::make_unique<RooflineCommand>(); }

}  // namespace quire
