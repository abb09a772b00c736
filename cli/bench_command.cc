#include "cli/bench_command.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "bench/harness/isolation.h"
#include "bench/harness/peers.h"
#include "bench/harness/selection.h"
#include "cli/remote_bench.h"
#include "cli/study_flags.h"
#include "quire/dtype.h"
#include "util/progress.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr size_t kMaxWorkloadsBytes = 16 << 20;

// Prints each result as it arrives, so that an interrupted run has lost nothing.
class BenchReport {
 public:
  BenchReport(const StudyFlags& study, RunInfo run, const std::vector<Workload>& cases,
              bool comparable)
      : study_(study), cases_(cases), run_(std::move(run)), progress_("bench", cases.size()) {
    if (comparable) peers_ = BestRecordedPeers(run_.device);
    study_.Text() << "backend " << Printable(run_.backend) << " on " << Printable(run_.device)
                  << "\n"
                  << ResultHeading(!peers_.empty()) << std::flush;
    progress_.Update(0);
  }

  void Add(CaseResult result) {
    result.as_step = std::ranges::any_of(
        cases_, [&](const Workload& each) { return each.as_step && each.name == result.name; });
    if (peers_.contains(result.name)) result.recorded_peer = peers_.at(result.name);
    progress_.Clear();
    study_.Text() << FormatResult(result) << std::flush;
    results_.push_back(std::move(result));
    progress_.Update(std::ssize(results_));
  }

  bool empty() const { return results_.empty(); }

  absl::Status Finish() {
    progress_.Clear();
    study_.Text() << FormatSummary(results_) << std::flush;
    if (!study_.json_path.empty()) {
      QUIRE_RETURN_IF_ERROR(WriteTextFile(study_.json_path, BenchJson(run_, results_)));
    }
    if (std::ranges::any_of(results_, &CaseResult::faulty)) {
      return absl::InternalError("some cases failed or gave wrong results");
    }
    if (std::ranges::none_of(results_, &CaseResult::measured)) {
      return absl::FailedPreconditionError("every case was skipped");
    }
    return absl::OkStatus();
  }

 private:
  const StudyFlags& study_;
  const std::vector<Workload>& cases_;
  const RunInfo run_;
  ProgressBar progress_;
  std::map<std::string, PeerTime> peers_;
  std::vector<CaseResult> results_;
};

class BenchCommand final : public Command {
 public:
  void DeclareFlags(Flags& flags) override {
    flags.Texts("--suite", "NAME", selection_.suites,
                "Run these suites; `scored` and `steps` each stand for several (default: all)");
    flags.Text("--filter", "REGEX", selection_.filter, "Run the cases whose names match");
    flags.Text("--workloads", "FILE", workloads_path_, "Read the cases from this JSON file");
    flags.Text("--dtype", "T", dtype_, "Run every case in fp16, bf16 or fp32");
    flags.Switch("--as-steps", selection_.as_steps, "Time every case as the `steps` suites are");
    flags.Switch("--list", list_, "Name the chosen cases, and run nothing");
    flags.Number("--timeout", timeout_seconds_, 0, "Fail a case after this many seconds; 0 never");
    study_.Declare(flags);
    flags.AtMostOneOf({"--list", "--json"});
#ifdef QUIRE_HAVE_SERVICE
    target_.Declare(flags);
    // A server chose these for itself when it started.
    for (const char* local :
         {"--backend", "--device", "--threads", "--kv-splits", "--force-sm80", "--without",
          "--max-shared-bytes", "--as-steps", "--kv-limit", "--timeout"}) {
      flags.AtMostOneOf({"--target", local});
    }
#endif
  }

  absl::Status Run([[maybe_unused]] const Flags& flags) override {
#ifdef QUIRE_HAVE_SERVICE
    QUIRE_RETURN_IF_ERROR(target_.Check(flags));
#endif
    QUIRE_ASSIGN_OR_RETURN(const std::vector<Workload> cases, Select());
    if (list_) {
      for (const Workload& workload : cases) {
        std::cout << absl::StrFormat("%-27s %-12s %9.1f MB %10.2f GFLOP\n",
                                     Printable(workload.name), Printable(workload.suite),
                                     BytesMoved(workload) / 1e6, Flops(workload) / 1e9);
      }
      return absl::OkStatus();
    }
    QUIRE_RETURN_IF_ERROR(study_.Check());
    std::optional<BenchReport> report;
    const auto on_open = [&](const std::string& backend, const std::string& device) {
      RunInfo run = study_.Describe(backend, device);
      run.dtype = selection_.dtype;
      if (!target_.target.empty()) run.commit = server_commit_;
      report.emplace(study_, std::move(run), cases, Comparable());
    };
    absl::Status status =
        RunCases(cases, {on_open, [&](CaseResult result) { report->Add(std::move(result)); }});
    // What was measured before a failure is kept. If nothing was, an earlier JSON file is.
    if (report && !report->empty()) status.Update(report->Finish());
    return status;
  }

 private:
  absl::Status RunCases(const std::vector<Workload>& cases, const RunObserver& observer) {
#ifdef QUIRE_HAVE_SERVICE
    if (!target_.target.empty()) {
      return RunRemotely(target_, selection_, study_.run, cases, observer, server_commit_);
    }
#endif
    return RunIsolated({.open_backend = [&] { return study_.OpenBackend(); },
                        .options = study_.run,
                        .timeout = std::chrono::seconds(timeout_seconds_),
                        .observer = observer},
                       cases);
  }

  absl::StatusOr<std::vector<Workload>> Select() {
    if (!dtype_.empty()) {
      QUIRE_ASSIGN_OR_RETURN(selection_.dtype, ParseDType(dtype_));
    }
    if (workloads_path_.empty()) return SelectWorkloads(selection_);
    QUIRE_ASSIGN_OR_RETURN(selection_.workloads, ReadTextFile(workloads_path_, kMaxWorkloadsBytes));
    selection_.workloads += '\n';  // An empty file is an error, not a call for the built-in cases.
    absl::StatusOr<std::vector<Workload>> cases = SelectWorkloads(selection_);
    if (cases.ok()) return cases;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s: %s", Printable(workloads_path_), cases.status().message()));
  }

  // Whether the cases and the method are those that the peers were recorded with.
  bool Comparable() const {
    return workloads_path_.empty() && dtype_.empty() && !study_.run.quick && !selection_.as_steps;
  }

  CaseSelection selection_;
  std::string workloads_path_;
  std::string dtype_;
  bool list_ = false;
  int32_t timeout_seconds_ = 120;
  StudyFlags study_;
  TargetFlags target_;
  std::string server_commit_;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace quire
