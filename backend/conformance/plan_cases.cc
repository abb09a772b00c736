// What holds across calls: graphs, streams, workspaces and batch invariance.

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/index_trial.h"
#include "backend/conformance/trial.h"
#include "backend/kv_format.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

using Steps = std::vector<std::vector<Sequence>>;

constexpr auto kStreamDelay = std::chrono::milliseconds(20);
constexpr BatchLimits kLooseLimits = {256, 2048, 1024, 128 * 1024};

// Work that strays to another stream overtakes this.
absl::Status Delay(Harness& harness) {
  return harness.device().Enqueue([] { std::this_thread::sleep_for(kStreamDelay); },
                                  harness.stream());
}

// Captures the scenario's own batch, and replays the graph on each of `steps` in the same memory.
// Returns the results of the last, whose seed is the scenario's plus the number of steps.
template <typename AnyTrial = Trial, typename AnyResults = Results>
absl::StatusOr<AnyResults> Replay(Harness& harness, Scenario scenario, const Steps& steps) {
  DeviceMemory memory(harness);
  const AnyTrial captured(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, captured, memory));
  const auto two_layers = [&] {
    QUIRE_RETURN_IF_ERROR(
        plan.ScheduleAndAttend(captured.batch(), captured.args(), harness.stream()));
    return plan.NextLayer(captured.batch(), captured.args(), harness.stream());
  };
  const auto graph = harness.device().Capture(two_layers, harness.stream());
  QUIRE_RETURN_IF_ERROR(captured.Explain(graph.status(), plan.plan.get()));
  absl::StatusOr<AnyResults> results;
  for (const std::vector<Sequence>& sequences : steps) {
    scenario.sequences = sequences;
    ++scenario.seed;
    memory.Rewind();
    AnyTrial trial(scenario, memory);
    absl::Status status = memory.Finish();
    if (status.ok()) status = (*graph)->Launch(harness.stream());
    results = status.ok() ? trial.Verify() : status;
    QUIRE_RETURN_IF_ERROR(trial.Explain(results.status(), plan.plan.get()));
  }
  QUIRE_RETURN_IF_ERROR(plan.CheckGuard(memory));
  return results;
}

void AddReplay(CaseList& list, const std::string& name, Scenario scenario, const Steps& steps) {
  const int width = 8192 / scenario.config.page_size;
  int longest = 0;
  int tokens = 0;
  for (const std::vector<Sequence>& step : steps) {
    int step_tokens = 0;
    for (const Sequence& sequence : step) {
      longest = std::max(longest, sequence.q_len);
      step_tokens += sequence.q_len;
    }
    tokens = std::max(tokens, step_tokens);
  }
  scenario.capacity = {.tokens = tokens, .table_width = width, .pages = width + (width / 4)};
  scenario.limits = {4, tokens, longest, 8192};
  scenario.sequences = steps.front();  // So that the case's work is counted.
  list.Add(name, scenario, [steps](Harness& harness, Scenario given) {
    given.sequences = Uniform(1, {1, 1, 1, 1});
    if (IsIndex(given.config))
      return Replay<IndexTrial, IndexResults>(harness, std::move(given), steps).status();
    return Replay(harness, std::move(given), steps).status();
  });
}

void AddReplays(CaseList& list) {
  const Steps decodes = {Uniform(1, {8192, 3, 0, 700}), Uniform(1, {2, 0, 0, 0}),
                         Uniform(1, {2000, 2001, 1999, 2048})};
  const Steps mixed = {{{1, 900}, {70, 70}, {6, 300}, {1, 1}},
                       {{1, 5}, {0, 0}, {0, 0}, {0, 0}},
                       {{2, 2}, {1, 3000}, {9, 40}, {50, 400}}};
  AttentionConfig fp8 = Gqa(8, 2, 128, DType::kBFloat16);
  fp8.kv_type = DType::kFloat8E4M3;
  fp8.table_form = PageTableForm::kCsr;
  AddReplay(list, "ReplayDecode", {Gqa(8, 2, 128)}, decodes);
  AddReplay(list, "ReplayFp8Decode", {.config = fp8, .append = true}, decodes);
  AddReplay(list, "ReplayMixed", {.config = Gqa(8, 2, 64), .append = true}, mixed);
  AddReplay(list, "ReplayFp8Mixed", {fp8}, mixed);
  AddReplay(list, "ReplayLatentDecode", {.config = Latent(16), .append = true}, decodes);
  AddReplay(list, "ReplayWideLatentDecode", {Latent(128)}, decodes);
  AddReplay(list, "ReplayLatentMixed", {Latent(16)}, mixed);
  AddReplay(list, "ReplayDecodeInOneCall", {.config = Gqa(8, 2, 128), .one_call = true}, decodes);
  AddReplay(list, "ReplayMixedInOneCall", {.config = fp8, .append = true, .one_call = true}, mixed);
  AddReplay(list, "ReplayLatentInOneCall", {.config = Latent(16), .one_call = true}, decodes);
  std::vector<Sequence> sharing = Uniform(1, {2100, 2049, 2200, 2070});
  for (Sequence& sequence : sharing) sequence.prefix_len = 2048;
  AddReplay(list, "ReplaySharedPrefixComesAndGoes", {Gqa(8, 2, 128)},
            {sharing, decodes[2], sharing});

  const AttentionConfig v4 =
      Selecting(Packed(64, CacheFormat::kLatent584),
                {.max_entries = 130, .slots = true, .max_extra_entries = 64});
  const Lists counted = {.counts = Sharing::kSeparate};
  for (const auto& [name, scenario] : std::vector<NamedScenario>{
           {"ShapeDim512Replay", {.config = Gqa(4, 1, 512), .append = true}},
           {"KeyRangesReplay",
            {.config = Gqa(8, 2, 128),
             .append = true,
             .ranges = {RangeRule::kImagesInWindow, 300}}},
           {"KeyRangesLatentReplay",
            {.config = Latent(16), .ranges = {RangeRule::kChunks, 1500}, .one_call = true}},
           {"PackedReplay", {.config = Packed(16, CacheFormat::kLatent656), .append = true}},
           {"SelectionReplay",
            {.config = Selecting(Latent(16), {300}), .append = true, .lists = counted}},
           {"SelectionTwoCachesReplay", {.config = v4, .lists = counted, .one_call = true}},
           {"SelectionGqaReplay", {Selecting(fp8, {40, 4})}},
           {"TopKeysReplay", {Indexer(32, 512)}},
           {"TopKeysRangesReplay",
            {.config = Indexer(16, 64), .ranges = {RangeRule::kCompressed, 4}}}}) {
    AddReplay(list, name + "Decode", scenario, decodes);
    AddReplay(list, name + "Mixed", scenario, mixed);
  }
}

// Enqueues all of `steps` on one plan before looking at any result.
absl::Status RunBackToBack(Harness& harness, Scenario scenario, const Steps& steps) {
  DeviceMemory memory(harness);
  std::deque<Trial> trials;
  for (const std::vector<Sequence>& sequences : steps) {
    scenario.sequences = sequences;
    ++scenario.seed;
    trials.emplace_back(scenario, memory);
  }
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, trials[0], memory));
  QUIRE_RETURN_IF_ERROR(Delay(harness));
  for (const Trial& trial : trials) {
    QUIRE_RETURN_IF_ERROR(trial.Explain(
        plan.ScheduleAndAttend(trial.batch(), trial.args(), harness.stream()), plan.plan.get()));
  }
  for (Trial& trial : trials) {
    QUIRE_RETURN_IF_ERROR(trial.Explain(trial.Verify().status(), plan.plan.get()));
  }
  return plan.CheckGuard(memory);
}

absl::Status CheckWorkspaceSize(Harness& harness, const Scenario& scenario) {
  QUIRE_RETURN_IF_ERROR(RunBackToBack(
      harness, scenario, {scenario.sequences, Uniform(1, {8192}), Crowd(100, 4, 100)}));
  AttentionBackend& backend = harness.backend();
  const BatchLimits limits = scenario.limits.value_or(BatchLimits{});
  QUIRE_ASSIGN_OR_RETURN(const size_t needed, backend.WorkspaceBytes(scenario.config, limits));
  constexpr size_t kTooLittle = 16;
  if (needed <= kTooLittle) return absl::OkStatus();
  DeviceMemory memory(harness);
  const Workspace workspace = {memory.Allocate(kTooLittle), kTooLittle};
  return ExpectRefusal(
      backend.Prepare(scenario.config, limits, workspace, harness.stream()).status(),
      absl::StrCat(needed));
}

// Fills Q, writes a page, copies it into place and attends, first directly and then from a graph.
// REQUIRES: `scenario` appends one sequence of exactly one page.
absl::Status CheckStreamOrder(Harness& harness, Scenario scenario) {
  const AttentionConfig& config = scenario.config;
  const Stream stream = harness.stream();
  const size_t query_bytes = static_cast<size_t>(config.page_size) * config.query_heads *
                             config.key_dim * SizeOf(config.query_type);
  DeviceMemory memory(harness);
  DeviceMemory plan_memory(harness);
  GuardedPlan plan;
  std::unique_ptr<Graph> graph;
  for (int round = 0; round < 3; ++round, ++scenario.seed) {
    memory.Rewind();
    Trial trial(scenario, memory);
    const int64_t spare = trial.paging().spare_page();
    std::vector<int64_t> slots(config.page_size);
    for (int i = 0; i < config.page_size; ++i) slots[i] = (spare * config.page_size) + i;
    AttendArgs args = trial.args();
    const WriteKvArgs write = {config, std::exchange(args.append, {}), args.cache,
                               memory.UploadIndices(slots, true), config.page_size};
    const CopyPagesArgs copy = {
        config, args.cache, memory.UploadIndices({spare}, false),
        memory.UploadIndices({trial.paging().Slot(0, 0) / config.page_size}, false), 1};
    std::byte* const query = memory.Allocate(query_bytes);
    memory.Poison(query, query_bytes);
    QUIRE_RETURN_IF_ERROR(memory.Finish());
    const void* const source = std::exchange(args.query.data, query);
    const auto work = [=, &harness, &plan, batch = trial.batch()] {
      QUIRE_RETURN_IF_ERROR(harness.device().Copy(query, source, query_bytes, stream));
      QUIRE_RETURN_IF_ERROR(harness.backend().WriteKv(write, stream));
      QUIRE_RETURN_IF_ERROR(harness.backend().CopyPages(copy, stream));
      return plan.ScheduleAndAttend(batch, args, stream);
    };
    if (round == 0) {
      QUIRE_ASSIGN_OR_RETURN(plan, GuardedPlan::Prepare(harness, trial, plan_memory));
    } else if (round == 1) {
      QUIRE_ASSIGN_OR_RETURN(graph, harness.device().Capture(work, stream));
    }
    QUIRE_RETURN_IF_ERROR(Delay(harness));
    QUIRE_RETURN_IF_ERROR(round == 0 ? work() : graph->Launch(stream));
    QUIRE_ASSIGN_OR_RETURN(const Results results, trial.TakeResults());
    QUIRE_RETURN_IF_ERROR(
        trial.Explain(Judge(scenario, Contents(scenario), results), plan.plan.get()));
  }
  return absl::OkStatus();
}

// Plans of three kinds take turns in one workspace, and each must give its first result again.
absl::Status CheckSharedWorkspace(Harness& harness, const Scenario& decode) {
  constexpr int kRounds = 10;
  QUIRE_ASSIGN_OR_RETURN(AttentionBackend* const backend, harness.WithSplits(decode.kv_splits));
  DeviceMemory memory(harness);
  std::deque<Trial> trials;
  std::vector<Results> expected;
  size_t bytes = 0;
  for (const auto& [config, q_len] :
       {std::pair{decode.config, 1}, {decode.config, 40}, {Latent(16), 1}}) {
    Scenario scenario = decode;
    scenario.config = config;
    for (Sequence& sequence : scenario.sequences) sequence.q_len = q_len;
    QUIRE_ASSIGN_OR_RETURN(expected.emplace_back(), Run(harness, scenario));
    const Trial& trial = trials.emplace_back(scenario, memory);
    QUIRE_ASSIGN_OR_RETURN(const size_t needed, backend->WorkspaceBytes(config, trial.limits()));
    bytes = std::max(bytes, needed);
  }
  const Workspace workspace = {memory.Allocate(bytes), bytes};
  memory.Poison(workspace.data, bytes);
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  for (int round = 0; round < kRounds; ++round) {
    Trial& trial = trials[round % trials.size()];
    GuardedPlan plan;
    QUIRE_ASSIGN_OR_RETURN(plan.plan, backend->Prepare(trial.scenario().config, trial.limits(),
                                                       workspace, harness.stream()));
    QUIRE_RETURN_IF_ERROR(plan.ScheduleAndAttend(trial.batch(), trial.args(), harness.stream()));
    QUIRE_ASSIGN_OR_RETURN(const Results results, trial.TakeResults());
    if (!std::ranges::equal(results, expected[round % trials.size()], SameBits)) {
      return trial.Explain(Failure("round %d differs from a fresh workspace", round),
                           plan.plan.get());
    }
  }
  return absl::OkStatus();
}

// The scenario's results from a graph that was captured on one-token sequences under loose limits,
// and has since run on the batch reversed.
absl::StatusOr<Results> RunFromGraph(Harness& harness, Scenario scenario) {
  const Steps steps = {{scenario.sequences.rbegin(), scenario.sequences.rend()},
                       scenario.sequences};
  Capacity& capacity = scenario.capacity;
  capacity.pages = 2;  // The pool's spare ones.
  for (const Sequence& sequence : scenario.sequences) {
    const int pages = (sequence.kv_len / scenario.config.page_size) + 1;
    capacity.tokens += std::max(sequence.q_len, 1);
    capacity.table_width = std::max(capacity.table_width, pages);
    capacity.pages += pages;
  }
  scenario.limits = kLooseLimits;
  scenario.sequences = Uniform(1, std::vector<int>(scenario.size(), 1));
  scenario.seed -= steps.size();
  return Replay(harness, std::move(scenario), steps);
}

// Each sequence alone under the tightest limits, all of them reversed within a larger batch under
// loose ones, and all of them from a graph, must give the bits that they gave together.
absl::Status CheckInvariance(Harness& harness, Scenario scenario) {
  for (int s = 0; s < scenario.size(); ++s) scenario.sequences[s].identity = 1000 + s;
  QUIRE_ASSIGN_OR_RETURN(const Results together, Run(harness, scenario));
  const auto differs = [&](int s, const char* company) {
    return Failure("%s\nsequence %d has other bits %s", scenario.ToString(), s, company);
  };
  Scenario other = scenario;
  for (int s = 0; s < scenario.size(); ++s) {
    other.sequences = {scenario.sequences[s]};
    QUIRE_ASSIGN_OR_RETURN(const Results alone, Run(harness, other));
    if (!SameBits(alone[0], together[s])) return differs(s, "alone");
  }
  if (harness.backend().Features().contains(Feature::kKeysBeyondLimit)) {
    other = scenario;
    other.limits = kLooseLimits;
    other.limits->max_kv_len = 1;
    QUIRE_ASSIGN_OR_RETURN(const Results beyond, Run(harness, other));
    for (int s = 0; s < scenario.size(); ++s) {
      if (!SameBits(beyond[s], together[s])) return differs(s, "beyond max_kv_len");
    }
  }
  other.sequences = Crowd(140, 2, 8);
  other.sequences.push_back({70, 70});
  other.sequences.insert(other.sequences.end(), scenario.sequences.rbegin(),
                         scenario.sequences.rend());
  other.limits = kLooseLimits;
  QUIRE_ASSIGN_OR_RETURN(const Results crowded, Run(harness, other));
  QUIRE_ASSIGN_OR_RETURN(const Results replayed, RunFromGraph(harness, scenario));
  for (int s = 0; s < scenario.size(); ++s) {
    if (!SameBits(crowded[crowded.size() - 1 - s], together[s])) return differs(s, "in a crowd");
    if (!SameBits(replayed[s], together[s])) return differs(s, "from a graph");
  }
  return absl::OkStatus();
}

bool IsPartOf(const SequenceResult& chunk, const SequenceResult& whole, int first_token,
              const AttentionConfig& config) {
  const auto part = [&](const std::vector<float>& all, int64_t row_size, size_t count) {
    const auto first = all.begin() + (row_size * config.query_heads * first_token);
    return std::vector(first, first + static_cast<int64_t>(count));
  };
  return SameBits(chunk, {part(whole.output, config.value_dim, chunk.output.size()),
                          part(whole.lse, 1, chunk.lse.size())});
}

// The chunks of a prompt, each alone and all in one batch, must give the bits of the whole.
// REQUIRES: `scenario` has one sequence, of more than 43 queries.
absl::Status CheckChunks(Harness& harness, Scenario scenario) {
  scenario.scores = Scores::kPeaked;  // Mixed queries depend on the lengths.
  QUIRE_ASSIGN_OR_RETURN(const Results whole, Run(harness, scenario));
  const Sequence prompt = scenario.sequences[0];
  std::vector<Sequence> chunks;
  int done = 0;
  for (const int length : {1, 3, 17, prompt.q_len - 43, 16, 5, 1}) {
    chunks.push_back({.q_len = length,
                      .kv_len = prompt.kv_len - prompt.q_len + done + length,
                      .identity = 0,
                      .first_token = done});
    done += length;
  }
  Steps batches = {chunks};
  for (const Sequence& chunk : chunks) batches.push_back({chunk});
  for (const std::vector<Sequence>& batch : batches) {
    scenario.sequences = batch;
    QUIRE_ASSIGN_OR_RETURN(const Results results, Run(harness, scenario));
    for (int s = 0; s < scenario.size(); ++s) {
      if (IsPartOf(results[s], whole[0], batch[s].first_token, scenario.config)) continue;
      return Failure("%s\nsequence %d has other bits than as tokens %d onwards of one chunk",
                     scenario.ToString(), s, batch[s].first_token);
    }
  }
  return absl::OkStatus();
}

void AddChunks(CaseList& list) {
  AttentionConfig windowed = Gqa(8, 1, 64, DType::kBFloat16);
  windowed.window.left = 100;
  AttentionConfig fp8 = Gqa(4, 1, 128, DType::kBFloat16);
  fp8.kv_type = DType::kFloat8E4M3;
  for (auto [name, scenario] : std::vector<NamedScenario>{
           {"Prompt", {Gqa(4, 1, 128), {{200, 200}}}},
           {"Window", {.config = windowed, .sequences = {{150, 400}}, .sinks = true}},
           {"Fp8", {fp8, {{70, 300}}}},
           {"LongContext", {Gqa(2, 1, 128, DType::kBFloat16), {{60, 8220}}}},
           {"Latent", {Latent(16), {{50, 1050}}}},
           // Some pieces' rows end in different tiles of one segment.
           {"LatentAcrossTiles", {Latent(4), {{150, 400}}}},
           {"Fp8LatentAcrossTiles", {WithFp8(Latent(4)), {{150, 400}}}},
           {"SmallLatentAcrossTiles", {Latent(4, 320, 256), {{150, 400}}}},
           {"Dim512AcrossTiles", {Gqa(4, 1, 512, DType::kBFloat16), {{150, 400}}}}}) {
    scenario.config.batch_invariant = true;
    list.Add("BatchInvariantChunksOf" + name, scenario, CheckChunks);
  }
}

void AddInvariance(CaseList& list) {
  std::vector<NamedScenario> workloads = Workloads();
  workloads.push_back({"LongDecode", {Gqa(8, 2, 128), {{1, 20'000}, {1, 5000}, {5, 9000}}}});
  workloads.push_back({"LongLatent", {Latent(16), {{1, 9000}, {2, 3000}}}});
  Scenario sharing = {.config = Gqa(8, 2, 128), .sequences = Uniform(1, {2100, 2049, 2300})};
  for (Sequence& sequence : sharing.sequences) sequence.prefix_len = 2048;
  workloads.push_back({"SharedPrefix", sharing});
  for (auto& [name, scenario] : workloads) {
    scenario.config.batch_invariant = true;
    list.Add("BatchInvariant" + name, scenario, CheckInvariance);
  }
}

void AddSparseInvariance(CaseList& list) {
  const std::vector<Sequence> mixed = {{1, 2500}, {3, 700}, {20, 150}, {1, 40}};
  const SelectionShape two_caches = {.max_entries = 200, .slots = true, .max_extra_entries = 70};
  const Ranges chunks = {RangeRule::kChunks, 96};
  for (auto [name, scenario] : std::vector<NamedScenario>{
           {"ShapeDim512", {Gqa(4, 1, 512), mixed}},
           {"ShapeLatent320", {Latent(32, 320, 256), mixed}},
           {"KeyRanges",
            {.config = Gqa(8, 2, 128), .sequences = mixed, .ranges = {RangeRule::kSweep, 900}}},
           {"KeyRangesLatent", {.config = Latent(16), .sequences = mixed, .ranges = chunks}},
           {"Packed", {Packed(16, CacheFormat::kLatent656), mixed}},
           {"Selection", {Selecting(Latent(8), {1100}), mixed}},
           {"SelectionTwoCaches",
            {Selecting(Packed(64, CacheFormat::kLatent584), two_caches), mixed}},
           {"SelectionGqa", {Selecting(Gqa(8, 2, 128), {150, 4}), mixed}}}) {
    scenario.config.batch_invariant = true;
    list.Add(name + "BatchInvariant", scenario, CheckInvariance);
  }
  const Lists shuffled = {.form = ListForm::kShuffled};  // Rough ones depend on the lengths.
  for (auto [name, scenario] : std::vector<NamedScenario>{
           {"KeyRanges", {.config = Gqa(4, 1, 128), .sequences = {{200, 430}}, .ranges = chunks}},
           {"Selection",
            {.config = Selecting(Latent(16), {300}), .sequences = {{50, 330}}, .lists = shuffled}},
           {"SelectionGqa",
            {.config = Selecting(Gqa(8, 2, 64), {3, 128}),
             .sequences = {{60, 660}},
             .lists = shuffled}}}) {
    scenario.config.batch_invariant = true;
    list.Add(name + "BatchInvariantChunks", scenario, CheckChunks);
  }
}

}  // namespace

void AddPlanCases(CaseList& list) {
  AddSparseInvariance(list);
  AddReplays(list);
  AddInvariance(list);
  AddChunks(list);

  const Steps queued = {Uniform(1, {5, 900}),   Uniform(1, {700, 2}), {{30, 30}, {1, 64}},
                        Uniform(1, {0, 1}),     {{1, 999}},           {{6, 400}, {20, 500}},
                        Uniform(2, {800, 800}), Uniform(1, {17, 16})};
  for (const AttentionConfig& config : {Gqa(8, 2, 128), Latent(16)}) {
    const std::string suffix = config.latent ? "Latent" : "";
    list.Add("StepsQueuedBehindADelay" + suffix,
             {.config = config, .sequences = queued[5], .limits = BatchLimits{2, 32, 30, 1000}},
             [queued](Harness& harness, const Scenario& s) {
               return RunBackToBack(harness, s, queued);
             });
    list.Add("SingleCallsQueuedBehindADelay" + suffix,
             {.config = config,
              .sequences = queued[6],
              .limits = BatchLimits{2, 2, 1, 1000},
              .one_call = true},
             [queued](Harness& harness, const Scenario& s) {
               return RunBackToBack(harness, s, {queued[0], queued[1], queued[4], queued[7]});
             });
    list.Add(
        "AllWorkOnTheCallersStream" + suffix,
        {.config = config, .sequences = {{config.page_size, config.page_size}}, .append = true},
        CheckStreamOrder);
  }
  list.Add("WorkspaceSize",
           {.config = Gqa(64, 4, 256),
            .sequences = Crowd(528, 1, 20),
            .limits = BatchLimits{528, 528, 4, 8192}},
           CheckWorkspaceSize);
  // The queries stand for the prefill among the three, which is most of the work.
  list.Add("PlansTakeTurnsInADirtyWorkspace",
           {.config = Gqa(8, 2, 128), .sequences = Uniform(40, {2048, 2048}), .kv_splits = 4},
           CheckSharedWorkspace);
}

}  // namespace quire::conformance
