#include "backend/conformance/trial.h"

#include <algorithm>
#include <utility>

#include "backend/conformance/list_upload.h"
#include "backend/feature_table.h"
#include "backend/kv_format.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

constexpr size_t kWorkspaceGuardBytes = 1024;
constexpr int64_t kSmallWork = 5'000'000;

template <typename ValueAt>
const float* UploadFloats(DeviceMemory& memory, int count, ValueAt value_at) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = value_at(i);
  return memory.Upload(values);
}

std::vector<float> Scaled(std::span<const float> numbers, float scale) {
  std::vector<float> scaled(numbers.begin(), numbers.end());
  for (float& number : scaled) number *= scale;
  return scaled;
}

absl::Status SkipUndeclaredFeatures(const AttentionBackend& backend, const BatchTrial& trial,
                                    const AttendArgs& args) {
  const Scenario& scenario = trial.scenario();
  bool beyond_limit = false;
  for (int s = 0; s < scenario.size() && scenario.limits; ++s) {
    beyond_limit |= std::ssize(scenario.HeldPositions(s)) > scenario.limits->max_kv_len;
  }
  const absl::Status status = CheckFeatures(backend.name(), AllFeatures() - backend.Features(),
                                            {scenario.config, trial.batch(), args, beyond_limit});
  return status.ok() ? status : Skip(std::string(status.message()));
}

absl::StatusOr<Results> RunTwice(const GuardedPlan& plan, Trial& trial, Stream stream) {
  QUIRE_RETURN_IF_ERROR(plan.ScheduleAndAttend(trial.batch(), trial.args(), stream));
  QUIRE_ASSIGN_OR_RETURN(Results results, trial.Verify());
  QUIRE_RETURN_IF_ERROR(plan.plan->Attend(trial.args(), stream));
  QUIRE_ASSIGN_OR_RETURN(const Results again, trial.TakeResults());
  for (size_t s = 0; s < results.size(); ++s) {
    if (SameBits(results[s], again[s])) continue;
    return Failure("the first Attend is right, but a second gives other bits for sequence %d", s);
  }
  return results;
}

absl::Status RunInOneCall(Plan& plan, Trial& trial, const Results& planned, Stream stream) {
  trial.UndoAppend();
  QUIRE_RETURN_IF_ERROR(plan.AttendOnce(trial.batch(), trial.args(), stream));
  const absl::StatusOr<Results> results = trial.Verify(planned);
  if (!results.ok()) {
    return {results.status().code(),
            absl::StrFormat("only AttendOnce is wrong: %s", results.status().message())};
  }
  if (trial.scenario().config.batch_invariant && !std::ranges::equal(*results, planned, SameBits)) {
    return Failure("AttendOnce gives other bits than Schedule and Attend");
  }
  return absl::OkStatus();
}

}  // namespace

void UploadScales(const Scenario& scenario, const Contents& contents, KvCache& cache,
                  DeviceMemory& memory) {
  const AttentionConfig& config = scenario.config;
  if (!FormatOf(config).takes_scales() || scenario.fp8_scales == Sharing::kNone) return;
  const int stride = scenario.fp8_scales == Sharing::kSeparate ? 1 : 0;
  const int count = stride == 1 ? config.kv_heads : 1;
  cache.key_scales = {UploadFloats(memory, count, [&](int h) { return contents.KeyScale(h); }),
                      stride};
  if (config.latent) return;
  cache.value_scales = {UploadFloats(memory, count, [&](int h) { return contents.ValueScale(h); }),
                        stride};
}

void StoreToken(const Scenario& scenario, const Contents& contents, int sequence, int position,
                int64_t slot, Pool& pool) {
  if (const KvFormat format = FormatOf(scenario.config); format.packed()) {
    const std::byte* stored = contents.Key(sequence, position, 0).stored.data();
    format.key.Copy(stored, stored + format.Place(0, 0, 1).scales, pool.Key(slot, 0),
                    pool.Scales(slot));
    return;
  }
  for (int head = 0; head < scenario.config.kv_heads; ++head) {
    std::ranges::copy(contents.Key(sequence, position, head).stored, pool.Key(slot, head));
    if (scenario.config.latent) continue;
    std::ranges::copy(contents.Value(sequence, position, head).stored, pool.Value(slot, head));
  }
}

Trial::Trial(Scenario scenario, DeviceMemory& memory)
    : BatchTrial(std::move(scenario), memory),
      contents_(scenario_),
      output_(NewTensor(
          "output", scenario_.output_scale > 0 ? DType::kFloat8E4M3 : scenario_.config.query_type,
          scenario_.config.query_heads, scenario_.config.value_dim)),
      lse_(NewTensor("lse", DType::kFloat32, scenario_.config.query_heads, 1)),
      max_scores_(lse_) {
  UploadCache();
  if (scenario_.tree_mask) UploadTreeMask();
  if (scenario_.has_lists()) UploadSelection();
  UploadQuery();
  if (scenario_.append) UploadNewTokens();
  UploadScoreOptions();
  ClearRefusedRows();
  args_.output = output_.Upload<void>(memory);
  if (scenario_.output_scale > 0) {
    args_.output_scale = memory.Upload(std::vector{scenario_.output_scale});
  }
  const Rows<float> lse = lse_.Upload<float>(memory);
  if (scenario_.lse) args_.lse = lse;
  args_.empty_lse = scenario_.empty_lse;
}

// Poison is NaN too, and would pass for the NaN that these rows must be given.
void Trial::ClearRefusedRows() {
  const std::vector<float> zeros(scenario_.config.value_dim);
  ForEachRow(scenario_, scenario_.config.query_heads, [&](int s, int token, int head) {
    if (!scenario_.sequences[s].refused) return;
    output_.Store(s, token, head, zeros);
    if (scenario_.lse) lse_.Store(s, token, head, std::span(zeros).first(1));
  });
}

RowTensor Trial::NewTensor(const std::string& name, DType type, int heads, int dim) const {
  return {tokens_, scenario_.row_layout, type, heads, dim, scenario_.misaligned == name};
}

template <typename RowOf>
InputRows Trial::UploadRows(const std::string& name, int heads, int first, int end, RowOf row_of) {
  if (first == end) return {};
  RowTensor tensor = NewTensor(name, scenario_.config.query_type, heads, end - first);
  ForEachRow(scenario_, heads, [&](int s, int token, int head) {
    const std::vector<float> row = row_of(s, token, head);
    if (!row.empty()) tensor.Store(s, token, head, std::span(row).subspan(first, end - first));
  });
  return tensor.Upload<const void>(*memory_);
}

std::set<int64_t> Trial::AppendedSlots() const {
  std::set<int64_t> slots;
  for (int s = 0; s < scenario_.size() && scenario_.append; ++s) {
    const Sequence& sequence = scenario_.sequences[s];
    for (int key = std::max(sequence.kv_len - sequence.q_len, 0); key < sequence.kv_len; ++key) {
      slots.insert(paging_.Slot(s, key));
    }
  }
  return slots;
}

// Stores the tokens that the backend is to append, or else all the others.
void Trial::FillPool(bool new_tokens) {
  const std::set<int64_t> appended = AppendedSlots();
  for (int s = 0; s < scenario_.size(); ++s) {
    const Sequence& sequence = scenario_.sequences[s];
    if (new_tokens && sequence.refused) continue;
    const std::vector<int> held = scenario_.HeldPositions(s);
    for (int64_t key = 0; key < std::ssize(held); ++key) {
      const int position = held[key];
      const int64_t slot = paging_.Slot(s, key);
      const bool is_new = appended.contains(slot);
      if (is_new != new_tokens || (!is_new && position < sequence.kv_start)) continue;
      if (slot != Paging::kAbsent) StoreToken(scenario_, contents_, s, position, slot, pool_);
    }
  }
}

void Trial::UploadCache() {
  FillPool(/*new_tokens=*/false);
  args_.cache = pool_.Upload(*memory_);
  if (scenario_.append) {
    pool_before_append_ = pool_;
    FillPool(/*new_tokens=*/true);
  }
  UploadScales(scenario_, contents_, args_.cache, *memory_);
  batch_.pages = paging_.Upload(pool_, args_.cache, *memory_);
}

void Trial::UploadTreeMask() {
  std::vector<uint64_t> words(tokens_.count);
  ForEachRow(scenario_, 1, [&](int s, int token, int /*head*/) {
    words[tokens_.offsets[s] + token] = contents_.TreeWord(s, token);
  });
  batch_.tree_mask = memory_->Upload(words);
}

void Trial::UploadSelection() {
  args_.selection = UploadLists(scenario_, tokens_, paging_, pool_, *memory_);
  if (scenario_.config.selection.max_extra_entries > 0) {
    args_.extra = UploadExtraKeys(scenario_, tokens_, *memory_);
  }
  if (scenario_.lists.max_scores) args_.max_scores = max_scores_.Upload<float>(*memory_);
  args_.lse_omits_sinks = scenario_.lists.lse_omits_sinks;
}

void Trial::UploadQuery() {
  const AttentionConfig& config = scenario_.config;
  const int cut = scenario_.separate_rope ? config.value_dim : config.key_dim;
  const auto query = [&](int s, int token, int head) { return contents_.Query(s, token, head); };
  args_.query = UploadRows("query", config.query_heads, 0, cut, query);
  args_.query_rope = UploadRows("query_rope", config.query_heads, cut, config.key_dim, query);
}

void Trial::UploadNewTokens() {
  const AttentionConfig& config = scenario_.config;
  const auto rows_of = [&](bool values) {
    return [this, values](int s, int token, int head) -> std::vector<float> {
      const int position = token + scenario_.sequences[s].kv_len - scenario_.sequences[s].q_len;
      if (position < 0) return {};
      return values ? Scaled(contents_.Value(s, position, head).numbers, contents_.ValueScale(head))
                    : Scaled(contents_.Key(s, position, head).numbers, contents_.KeyScale(head));
    };
  };
  const int cut = scenario_.separate_rope ? config.value_dim : config.key_dim;
  const int heads = config.kv_heads;
  NewKv& append = args_.append;
  append.keys = UploadRows("append.keys", heads, 0, cut, rows_of(false));
  append.key_rope = UploadRows("append.key_rope", heads, cut, config.key_dim, rows_of(false));
  if (config.latent) return;
  append.values = UploadRows("append.values", heads, 0, config.value_dim, rows_of(true));
}

void Trial::UploadScoreOptions() {
  const int heads = scenario_.config.query_heads;
  if (scenario_.scale || scenario_.config.latent) args_.scale = contents_.scale();
  args_.soft_cap = scenario_.soft_cap;
  if (scenario_.sinks) {
    args_.sinks = UploadFloats(*memory_, heads, [&](int head) { return contents_.Sink(head); });
  }
  if (scenario_.alibi == Sharing::kNone) return;
  const bool separate = scenario_.alibi == Sharing::kSeparate;
  args_.alibi_sequence_stride = separate ? heads : 0;
  args_.alibi_slopes = UploadFloats(*memory_, heads * (separate ? scenario_.size() : 1),
                                    [&](int i) { return contents_.Slope(i / heads, i % heads); });
}

absl::StatusOr<Results> Trial::TakeResults() {
  const bool has_maxima = scenario_.lists.max_scores;
  for (RowTensor* tensor : {&output_, &lse_, &max_scores_}) {
    if (tensor == &max_scores_ && !has_maxima) continue;
    tensor->Download(*memory_);
    tensor->PoisonOnDevice(*memory_);
  }
  QUIRE_RETURN_IF_ERROR(memory_->Finish());

  const size_t heads = scenario_.config.query_heads;
  const size_t dim = scenario_.config.value_dim;
  Results results(scenario_.size());
  for (int s = 0; s < scenario_.size(); ++s) {
    results[s].output.resize(scenario_.sequences[s].q_len * heads * dim);
    if (scenario_.lse) results[s].lse.resize(scenario_.sequences[s].q_len * heads);
    if (has_maxima) results[s].max_scores.resize(scenario_.sequences[s].q_len * heads);
  }
  ForEachRow(scenario_, scenario_.config.query_heads, [&](int s, int token, int head) {
    const size_t row = (token * heads) + head;
    output_.Take(s, token, head, std::span(results[s].output).subspan(row * dim, dim));
    if (scenario_.lse) lse_.Take(s, token, head, std::span(results[s].lse).subspan(row, 1));
    if (!has_maxima) return;
    max_scores_.Take(s, token, head, std::span(results[s].max_scores).subspan(row, 1));
  });
  if (!output_.HoldsOnlyPoison()) return Failure("output was written outside the sequences' rows");
  if (!lse_.HoldsOnlyPoison()) return Failure("lse was written outside the sequences' rows");
  if (!max_scores_.HoldsOnlyPoison()) {
    return Failure("max_scores was written outside the sequences' rows");
  }
  return results;
}

absl::StatusOr<Results> Trial::Verify(const Results& known_good) {
  QUIRE_ASSIGN_OR_RETURN(Results results, TakeResults());
  if (scenario_.append) QUIRE_RETURN_IF_ERROR(pool_.Compare(*memory_));
  if (std::ranges::equal(results, known_good, SameBits)) return results;
  QUIRE_RETURN_IF_ERROR(Judge(scenario_, contents_, results));
  return results;
}

void Trial::UndoAppend() {
  if (pool_before_append_) pool_before_append_->Refresh(*memory_);
}

absl::StatusOr<GuardedPlan> GuardedPlan::Prepare(Harness& harness, const BatchTrial& trial,
                                                 DeviceMemory& memory, const AttendArgs& args) {
  const auto prepare = [&]() -> absl::StatusOr<GuardedPlan> {
    const AttentionConfig& config = trial.scenario().config;
    QUIRE_ASSIGN_OR_RETURN(AttentionBackend* const backend,
                           harness.WithSplits(trial.scenario().kv_splits));
    QUIRE_RETURN_IF_ERROR(SkipUndeclaredFeatures(*backend, trial, args));
    QUIRE_ASSIGN_OR_RETURN(const size_t bytes, backend->WorkspaceBytes(config, trial.limits()));
    const Workspace workspace = {memory.Allocate(bytes + kWorkspaceGuardBytes), bytes};
    memory.Poison(workspace.data, bytes + kWorkspaceGuardBytes);
    QUIRE_RETURN_IF_ERROR(memory.Finish());
    QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<Plan> plan,
                           backend->Prepare(config, trial.limits(), workspace, harness.stream()));
    return GuardedPlan{std::move(plan), workspace, trial.scenario().one_call};
  };
  absl::StatusOr<GuardedPlan> prepared = prepare();
  QUIRE_RETURN_IF_ERROR(trial.Explain(prepared.status(), nullptr));
  return prepared;
}

absl::Status GuardedPlan::ScheduleAndAttend(const Batch& batch, const AttendArgs& args,
                                            Stream stream) const {
  if (one_call) return plan->AttendOnce(batch, args, stream);
  QUIRE_RETURN_IF_ERROR(plan->Schedule(batch, stream));
  return plan->Attend(args, stream);
}

absl::Status GuardedPlan::ScheduleAndAttend(const Batch& batch, const TopKeysArgs& args,
                                            Stream stream) const {
  QUIRE_RETURN_IF_ERROR(plan->Schedule(batch, stream));
  return plan->TopKeys(args, stream);
}

absl::Status GuardedPlan::NextLayer(const Batch& batch, const AttendArgs& args,
                                    Stream stream) const {
  return one_call ? plan->AttendOnce(batch, args, stream) : plan->Attend(args, stream);
}

absl::Status GuardedPlan::NextLayer(const Batch& /*batch*/, const TopKeysArgs& args,
                                    Stream stream) const {
  return plan->TopKeys(args, stream);
}

absl::Status GuardedPlan::CheckGuard(DeviceMemory& memory) const {
  const std::vector<std::byte> guard =
      memory.Read(static_cast<std::byte*>(workspace.data) + workspace.bytes, kWorkspaceGuardBytes);
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  if (std::ranges::count(guard, kPoison) == std::ssize(guard)) return absl::OkStatus();
  return Failure("the plan wrote beyond its workspace of %d bytes", workspace.bytes);
}

absl::StatusOr<Results> Run(Harness& harness, const Scenario& scenario) {
  DeviceMemory memory(harness);
  Trial trial(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, trial, memory));
  absl::StatusOr<Results> results = RunTwice(plan, trial, harness.stream());
  absl::Status status = results.status();
  if (status.ok() && (!harness.on_host() || scenario.Work() < kSmallWork)) {
    status = RunInOneCall(*plan.plan, trial, *results, harness.stream());
  }
  if (status.ok()) status = plan.CheckGuard(memory);
  QUIRE_RETURN_IF_ERROR(trial.Explain(status, plan.plan.get()));
  return results;
}

}  // namespace quire::conformance
