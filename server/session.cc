#include "server/session.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/convert.h"
#include "server/log.h"
#include "server/operands.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr size_t kMaxSaltBytes = 1024;

std::vector<Content> ContentOf(const google::protobuf::RepeatedPtrField<v1::Content>& content) {
  std::vector<Content> runs;
  runs.reserve(content.size());
  for (const v1::Content& run : content)
    runs.push_back({run.position(), run.length(), run.digest()});
  return runs;
}

// Ends the step as `request` says. Returns how many of its `tokens` were kept.
absl::StatusOr<int64_t> Keep(PagedKvCache& cache, StepId step, int64_t tokens,
                             const v1::Commit& request) {
  const auto& counts = request.keep_counts();
  if (request.paths().empty()) {
    QUIRE_RETURN_IF_ERROR(cache.Commit(step, counts));
    return counts.empty() ? tokens : std::accumulate(counts.begin(), counts.end(), int64_t{0});
  }
  if (!counts.empty()) return InvalidArgument("keep_counts and paths are both set; set one");
  std::vector<absl::Span<const int32_t>> paths;
  paths.reserve(request.paths_size());
  int64_t kept = 0;
  for (const v1::Commit::Path& path : request.paths()) {
    paths.emplace_back(path.indices());
    kept += path.indices_size();
  }
  QUIRE_RETURN_IF_ERROR(cache.CommitPaths(step, paths));
  return kept;
}

absl::Status UnknownSequence(const char* field, uint64_t sequence) {
  return absl::NotFoundError(absl::StrFormat(
      "%s is %d, which is not a sequence of this session; admit it first", field, sequence));
}

}  // namespace

Session::Session(const SessionContext& context, Exchange& exchange, Call call)
    : context_(context),
      exchange_(exchange),
      quota_(context.limits.max_session_pages() > 0
                 ? std::make_shared<PageQuota>(context.limits.max_session_pages())
                 : nullptr),
      call_(std::move(call)),
      regions_(context.access.device, context.regions, context.limits.max_session_regions()),
      layers_(context.model),
      moves_(context.cache, context.limits) {}

Session::~Session() {
  // Neither call can fail: the handles are live.
  for (const auto& [number, step] : steps_) context_.cache.Abort(step.id).IgnoreError();
  for (const auto& [number, sequence] : sequences_) context_.cache.Free(sequence.id).IgnoreError();
}

Reply Session::Handle(const v1::SessionRequest& request) {
  const std::lock_guard lock(mutex_);
  call_.deadline = request.timeout_ms() == 0
                       ? Clock::time_point::max()
                       : Clock::now() + std::chrono::milliseconds(request.timeout_ms());
  Reply reply = {.operation = request.operation_case()};
  reply.response.set_id(request.id());
  if (const absl::Status status = Dispatch(request, reply); !status.ok()) {
    reply.transfer.reset();
    SetStatus(context_.access.executor.Observe(status), reply.response);
  }
  return reply;
}

absl::Status Session::Dispatch(const v1::SessionRequest& request, Reply& reply) {
  switch (request.operation_case()) {
    case v1::SessionRequest::kAdmit:
      return Admit(request.admit(), *reply.response.mutable_admitted());
    case v1::SessionRequest::kBeginStep:
      return BeginStep(request.begin_step());
    case v1::SessionRequest::kAttendLayer:
      return AttendLayer(request.attend_layer(), reply);
    case v1::SessionRequest::kCommit:
      return Commit(request.commit());
    case v1::SessionRequest::kAbort:
      return Abort(request.abort());
    case v1::SessionRequest::kFork:
      return Fork(request.fork());
    case v1::SessionRequest::kTruncate:
      return Truncate(request.truncate());
    case v1::SessionRequest::kFree:
      return Free(request.free());
    case v1::SessionRequest::kConfigureLayer:
      return ConfigureLayer(request.configure_layer());
    case v1::SessionRequest::kRegisterRegion:
      return regions_.Register(request.register_region());
    case v1::SessionRequest::kUnregisterRegion:
      return regions_.Unregister(request.unregister_region().region());
    case v1::SessionRequest::kReserve:
      return exchange_.Reserve(request.reserve().bytes(), call_);
    case v1::SessionRequest::kLookup:
      return Lookup(request.lookup(), reply.response);
    case v1::SessionRequest::kGetLength:
      return GetLength(request.get_length(), reply.response);
    case v1::SessionRequest::kDropPrefixes:
      return DropPrefixes();
    case v1::SessionRequest::kBeginExport:
      return BeginExport(request.begin_export(), *reply.response.mutable_export_size());
    case v1::SessionRequest::kReadExport:
      return moves_.ReadExport(request.read_export().number(), *reply.response.mutable_piece());
    case v1::SessionRequest::kAbortExport:
      return moves_.AbortExport(request.abort_export().number());
    case v1::SessionRequest::kBeginImport:
      return BeginImport(request.begin_import());
    case v1::SessionRequest::kWriteImport:
      return moves_.WriteImport(request.write_import().number(), request.write_import().data());
    case v1::SessionRequest::kFinishImport:
      return FinishImport(request.finish_import(), reply.response);
    case v1::SessionRequest::kAbortImport:
      return moves_.EndImport(request.abort_import().number()).status();
    case v1::SessionRequest::OPERATION_NOT_SET:
      break;
  }
  return InvalidArgument("operation is not set, or is one that this server does not know");
}

absl::Status Session::Admit(const v1::Admit& request, v1::Admitted& result) {
  QUIRE_RETURN_IF_ERROR(CheckAdmitting());
  QUIRE_RETURN_IF_ERROR(CheckRoomFor("sequence", request.sequence()));
  QUIRE_ASSIGN_OR_RETURN(const PrefixScope scope, ScopeOf(request.tokens_size(), request.salt()));
  const std::vector<Content> content = ContentOf(request.content());
  QUIRE_ASSIGN_OR_RETURN(const Admission admission,
                         context_.cache.Admit(request.tokens(), {scope, quota_, content}));
  sequences_[request.sequence()] = {admission.sequence};
  result.set_cached_tokens(admission.cached_tokens);
  return absl::OkStatus();
}

absl::Status Session::Lookup(const v1::Lookup& request, v1::SessionResponse& response) const {
  QUIRE_ASSIGN_OR_RETURN(const PrefixScope scope, ScopeOf(request.tokens_size(), request.salt()));
  response.set_length(context_.cache.Lookup(request.tokens(), scope, ContentOf(request.content())));
  return absl::OkStatus();
}

absl::Status Session::GetLength(const v1::GetLength& request, v1::SessionResponse& response) const {
  const auto found = sequences_.find(request.sequence());
  if (found == sequences_.end()) return UnknownSequence("sequence", request.sequence());
  QUIRE_ASSIGN_OR_RETURN(const int32_t length, context_.cache.Length(found->second.id));
  response.set_length(length);
  return absl::OkStatus();
}

absl::Status Session::DropPrefixes() {
  // Dropping them all also frees their pages at once.
  context_.cache.DropPrefixes(call_.sole_tenant ? std::nullopt
                                                : std::optional<std::string_view>(call_.tenant));
  Log(LogLevel::kInfo, "a tenant's prefixes were dropped",
      {{"peer", call_.peer}, {"tenant", call_.tenant}});
  return absl::OkStatus();
}

absl::Status Session::BeginStep(const v1::BeginStep& request) {
  if (steps_.contains(request.step())) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "step %d is open; commit it, abort it or choose another number", request.step()));
  }
  if (std::ssize(steps_) >= context_.limits.max_session_steps()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this session has %d open steps, which is max_session_steps; end one", steps_.size()));
  }
  if (request.entries_size() > context_.limits.max_session_sequences()) {
    return InvalidArgument("entries has %d sequences, but max_session_sequences is %d",
                           request.entries_size(), context_.limits.max_session_sequences());
  }
  Step step = {.began = Clock::now()};
  std::vector<StepEntry> entries;
  entries.reserve(request.entries_size());
  std::vector<std::vector<TokenSpan>> spans(request.entries_size());
  for (const v1::BeginStep::Entry& entry : request.entries()) {
    const absl::StatusOr<SequenceId> id = FindIdle("sequence", entry.sequence());
    if (!id.ok()) {
      return {id.status().code(),
              absl::StrCat("entries[", entries.size(), "].", id.status().message())};
    }
    std::vector<TokenSpan>& own = spans[entries.size()];
    for (const v1::BeginStep::Span& span : entry.spans())
      own.push_back({span.position(), span.length()});
    entries.push_back({*id, entry.tokens(), entry.tree_mask(), own});
    step.sequences.push_back(entry.sequence());
    step.tokens += entry.tokens_size();
  }
  QUIRE_RETURN_IF_ERROR(context_.access.executor.Run(call_, [&](Stream stream) {
    QUIRE_ASSIGN_OR_RETURN(step.id, context_.cache.BeginStep(entries, stream));
    return absl::OkStatus();
  }));
  for (const uint64_t sequence : step.sequences) sequences_[sequence].step = request.step();
  step.last_named = Clock::now();
  steps_[request.step()] = std::move(step);
  return absl::OkStatus();
}

absl::Status Session::AttendLayer(const v1::AttendLayer& request, Reply& reply) {
  QUIRE_ASSIGN_OR_RETURN(const Steps::iterator found, FindStep(request.step()));
  const Step& step = found->second;
  const int32_t layer = request.layer();
  QUIRE_ASSIGN_OR_RETURN(const v1::ConfigureLayer* const parameters, layers_.Find(layer));
  const int32_t keys_layer = context_.model.KeysOf(layer);

  reply.transfer = std::make_unique<Transfer>(context_.access, &regions_);
  Transfer& transfer = *reply.transfer;
  const OperandFields fields = {.query_tokens = step.tokens,
                                .kv_tokens = step.tokens,
                                .borrows_keys = keys_layer != layer,
                                .query = request.query(),
                                .key = request.key(),
                                .value = request.value(),
                                .parameters = *parameters,
                                .return_lse = request.return_lse(),
                                .output = request.has_output() ? &request.output() : nullptr,
                                .lse = request.has_lse() ? &request.lse() : nullptr};
  QUIRE_ASSIGN_OR_RETURN(const Operands operands,
                         Operands::Add(context_.model.GroupOf(layer).config, fields, transfer,
                                       *reply.response.mutable_attended()));
  return transfer.Run(call_, [&](Stream stream) {
    return context_.cache.Attend(step.id, keys_layer, operands.Args(transfer), stream);
  });
}

absl::Status Session::Commit(const v1::Commit& request) {
  QUIRE_ASSIGN_OR_RETURN(const Steps::iterator found, FindStep(request.step()));
  const Step& step = found->second;
  QUIRE_ASSIGN_OR_RETURN(const int64_t kept, Keep(context_.cache, step.id, step.tokens, request));
  context_.metrics.ObserveStep(Clock::now() - step.began, kept);
  Forget(found);
  return absl::OkStatus();
}

absl::Status Session::Abort(const v1::Abort& request) {
  QUIRE_ASSIGN_OR_RETURN(const Steps::iterator found, FindStep(request.step()));
  QUIRE_RETURN_IF_ERROR(context_.cache.Abort(found->second.id));
  Forget(found);
  return absl::OkStatus();
}

absl::Status Session::Fork(const v1::Fork& request) {
  QUIRE_ASSIGN_OR_RETURN(const SequenceId parent, FindIdle("parent", request.parent()));
  QUIRE_RETURN_IF_ERROR(CheckRoomFor("child", request.child()));
  QUIRE_ASSIGN_OR_RETURN(const SequenceId child, context_.cache.Fork(parent));
  sequences_[request.child()] = {child};
  return absl::OkStatus();
}

absl::Status Session::Truncate(const v1::Truncate& request) {
  QUIRE_ASSIGN_OR_RETURN(const SequenceId id, FindIdle("sequence", request.sequence()));
  return context_.cache.Truncate(id, request.length());
}

absl::Status Session::Free(const v1::Free& request) {
  const auto node = sequences_.extract(request.sequence());
  if (node.empty()) return UnknownSequence("sequence", request.sequence());
  return context_.cache.Free(node.mapped().id);
}

absl::Status Session::ConfigureLayer(const v1::ConfigureLayer& request) {
  QUIRE_RETURN_IF_ERROR(layers_.Validate(request));
  if (!sequences_.empty() || !steps_.empty() || moves_.importing()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("this session has %d sequences, %d open steps and %d imports; configure "
                        "layers while it has none",
                        sequences_.size(), steps_.size(), int{moves_.importing()}));
  }
  layers_.Set(request);
  return absl::OkStatus();
}

absl::Status Session::BeginExport(const v1::BeginExport& request, v1::ExportSize& result) {
  QUIRE_ASSIGN_OR_RETURN(const SequenceId id, FindIdle("sequence", request.sequence()));
  return moves_.BeginExport(request.number(), id, result);
}

absl::Status Session::BeginImport(const v1::BeginImport& request) {
  QUIRE_RETURN_IF_ERROR(CheckAdmitting());
  ImportOptions options = {.tenant = call_.tenant, .adapter = layers_.Key(), .quota = quota_};
  if (request.has_max_bytes()) options.max_bytes = request.max_bytes();
  return moves_.BeginImport(request.number(), std::move(options));
}

absl::Status Session::FinishImport(const v1::FinishImport& request, v1::SessionResponse& response) {
  QUIRE_ASSIGN_OR_RETURN(const auto import, moves_.EndImport(request.number()));
  QUIRE_RETURN_IF_ERROR(CheckRoomFor("sequence", request.sequence()));
  QUIRE_ASSIGN_OR_RETURN(const Admission admission, import->Finish());
  sequences_[request.sequence()] = {admission.sequence};
  response.set_length(admission.cached_tokens);
  return absl::OkStatus();
}

absl::Status Session::CheckAdmitting() const {
  if (!context_.draining) return absl::OkStatus();
  return absl::UnavailableError("the server is stopping; admit the sequence on another");
}

absl::StatusOr<PrefixScope> Session::ScopeOf(int prompt_tokens, const std::string& salt) const {
  if (salt.size() > kMaxSaltBytes) {
    return InvalidArgument("salt has %d bytes, but must have at most %d; send a hash of it",
                           salt.size(), kMaxSaltBytes);
  }
  if (prompt_tokens > context_.limits.max_sequence_length()) {
    return InvalidArgument("tokens has %d entries, but max_sequence_length is %d; send fewer",
                           prompt_tokens, context_.limits.max_sequence_length());
  }
  return PrefixScope{.tenant = call_.tenant, .salt = salt, .adapter = layers_.Key()};
}

absl::Status Session::CheckRoomFor(const char* field, uint64_t sequence) const {
  if (sequences_.contains(sequence)) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "%s is %d, which is in use; free it or choose another number", field, sequence));
  }
  if (std::ssize(sequences_) >= context_.limits.max_session_sequences()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("this session has %d sequences, which is max_session_sequences; free one",
                        sequences_.size()));
  }
  return absl::OkStatus();
}

absl::StatusOr<SequenceId> Session::FindIdle(const char* field, uint64_t sequence) const {
  const auto found = sequences_.find(sequence);
  if (found == sequences_.end()) return UnknownSequence(field, sequence);
  if (found->second.step) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s is %d, which is in step %d; commit or abort that first", field,
                        sequence, *found->second.step));
  }
  return found->second.id;
}

absl::StatusOr<Session::Steps::iterator> Session::FindStep(uint64_t step) {
  const auto found = steps_.find(step);
  if (found == steps_.end()) {
    return absl::NotFoundError(absl::StrFormat(
        "step is %d, which is not open: it never began, has ended, or was aborted after %d ms "
        "without a request; begin it again",
        step, context_.limits.step_timeout_ms()));
  }
  found->second.last_named = Clock::now();
  found->second.silence = {};
  return found;
}

Session::Steps::iterator Session::Forget(Steps::iterator step) {
  for (const uint64_t number : step->second.sequences) {
    // During the step, the number may have been freed and given to another sequence.
    const auto found = sequences_.find(number);
    if (found != sequences_.end() && found->second.step == step->first) found->second.step.reset();
  }
  return steps_.erase(step);
}

void Session::CountSilence(Clock::time_point since) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return;  // A request has just come.
  const Clock::time_point now = Clock::now();
  for (auto step = steps_.begin(); step != steps_.end();) {
    step->second.silence += now - std::max(since, step->second.last_named);
    if (step->second.silence < std::chrono::milliseconds(context_.limits.step_timeout_ms())) {
      ++step;
      continue;
    }
    context_.cache.Abort(step->second.id).IgnoreError();  // It is open, so this cannot fail.
    context_.metrics.CountExpiredStep();
    Log(LogLevel::kWarning, "a step timed out and was aborted",
        {{"peer", call_.peer}, {"step", std::to_string(step->first)}});
    step = Forget(step);
  }
}

}  // namespace quire
