#include "server/session.h"

#include <chrono>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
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

v1::ConfigureLayer WithDefaults(v1::ConfigureLayer layer, const ModelGroup& group) {
  layer.DiscardUnknownFields();
  v1::ScoreOptions& scores = *layer.mutable_scores();
  if (!scores.has_scale()) scores.set_scale(group.scale);
  if (!scores.has_soft_cap()) scores.set_soft_cap(group.soft_cap);
  return layer;
}

// Equal exactly if the layers' FP8 scales are.
std::string EncodeScales(const std::vector<v1::ConfigureLayer>& layers) {
  std::string encoded;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    for (const float scale : layers[layer].key_scales()) {
      absl::StrAppendFormat(&encoded, "k%d=%a;", layer, scale);
    }
    for (const float scale : layers[layer].value_scales()) {
      absl::StrAppendFormat(&encoded, "v%d=%a;", layer, scale);
    }
  }
  return encoded;
}

absl::Status UnknownSequence(const char* field, uint64_t sequence) {
  return absl::NotFoundError(absl::StrFormat(
      "%s is %d, which is not a sequence of this session; admit it first", field, sequence));
}

}  // namespace

Session::Session(const SessionContext& context, Call call)
    : context_(context),
      quota_(context.limits.max_session_pages() > 0
                 ? std::make_shared<PageQuota>(context.limits.max_session_pages())
                 : nullptr),
      call_(std::move(call)),
      regions_(context.access.device, context.regions, context.limits.max_session_regions()),
      layers_(context.model.num_layers()) {
  for (const ModelGroup& group : context.model.groups) {
    for (const int32_t layer : group.layers) layers_[layer] = WithDefaults({}, group);
  }
}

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
  ExpireStepsLocked();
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
    case v1::SessionRequest::OPERATION_NOT_SET:
      break;
  }
  return InvalidArgument("operation is not set, or is one that this server does not know");
}

absl::Status Session::Admit(const v1::Admit& request, v1::Admitted& result) {
  if (context_.draining) {
    return absl::UnavailableError("the server is stopping; admit the sequence on another");
  }
  QUIRE_RETURN_IF_ERROR(CheckRoomFor("sequence", request.sequence()));
  if (request.salt().size() > kMaxSaltBytes) {
    return InvalidArgument("salt has %d bytes, but must have at most %d; send a hash of it",
                           request.salt().size(), kMaxSaltBytes);
  }
  if (request.tokens_size() > context_.limits.max_sequence_length()) {
    return InvalidArgument("tokens has %d entries, but max_sequence_length is %d; send fewer",
                           request.tokens_size(), context_.limits.max_sequence_length());
  }
  const PrefixScope scope = {.tenant = call_.tenant, .salt = request.salt(), .adapter = scales_};
  QUIRE_ASSIGN_OR_RETURN(const Admission admission,
                         context_.cache.Admit(request.tokens(), {scope, quota_}));
  sequences_[request.sequence()] = {admission.sequence};
  result.set_cached_tokens(admission.cached_tokens);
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
  for (const v1::BeginStep::Entry& entry : request.entries()) {
    const absl::StatusOr<SequenceId> id = FindIdle("sequence", entry.sequence());
    if (!id.ok()) {
      return {id.status().code(),
              absl::StrCat("entries[", entries.size(), "].", id.status().message())};
    }
    entries.push_back({*id, entry.tokens()});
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
  Step& step = found->second;
  // Time spent waiting for the device is not the client's silence.
  const absl::Cleanup touch = [&] { step.last_named = Clock::now(); };
  const int32_t layer = request.layer();
  QUIRE_RETURN_IF_ERROR(CheckLayer(layer));
  const ModelGroup& group = context_.model.GroupOf(layer);
  if (group.has_sinks && layers_[layer].scores().sinks().empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "layer %d has sinks; supply them through ConfigureLayer before the first Admit", layer));
  }

  reply.transfer = std::make_unique<Transfer>(context_.access, &regions_);
  Transfer& transfer = *reply.transfer;
  const OperandFields fields = {.query_tokens = step.tokens,
                                .kv_tokens = step.tokens,
                                .query = request.query(),
                                .key = request.key(),
                                .value = request.value(),
                                .parameters = layers_[layer],
                                .return_lse = request.return_lse(),
                                .output = request.has_output() ? &request.output() : nullptr,
                                .lse = request.has_lse() ? &request.lse() : nullptr};
  QUIRE_ASSIGN_OR_RETURN(
      const Operands operands,
      Operands::Add(group.config, fields, transfer, *reply.response.mutable_attended()));
  return transfer.Run(call_, [&](Stream stream) {
    return context_.cache.Attend(step.id, layer, operands.Args(transfer), stream);
  });
}

absl::Status Session::Commit(const v1::Commit& request) {
  QUIRE_ASSIGN_OR_RETURN(const Steps::iterator found, FindStep(request.step()));
  const Step& step = found->second;
  const auto& kept = request.keep_counts();
  QUIRE_RETURN_IF_ERROR(context_.cache.Commit(step.id, kept));
  context_.metrics.ObserveStep(
      Clock::now() - step.began,
      kept.empty() ? step.tokens : std::accumulate(kept.begin(), kept.end(), int64_t{0}));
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
  QUIRE_RETURN_IF_ERROR(CheckLayer(request.layer()));
  const ModelGroup& group = context_.model.GroupOf(request.layer());
  QUIRE_RETURN_IF_ERROR(ValidateLayer(request, group.config));
  if (!sequences_.empty() || !steps_.empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "this session has %d sequences and %d open steps; configure layers while it has none",
        sequences_.size(), steps_.size()));
  }
  layers_[request.layer()] = WithDefaults(request, group);
  scales_ = EncodeScales(layers_);
  return absl::OkStatus();
}

absl::Status Session::CheckLayer(int32_t layer) const {
  if (layer >= 0 && layer < std::ssize(layers_)) return absl::OkStatus();
  return InvalidArgument("layer is %d, but must be from 0 to %d", layer, layers_.size() - 1);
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

void Session::ExpireSteps() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock.owns_lock()) ExpireStepsLocked();
}

void Session::ExpireStepsLocked() {
  const Clock::time_point oldest =
      Clock::now() - std::chrono::milliseconds(context_.limits.step_timeout_ms());
  for (auto step = steps_.begin(); step != steps_.end();) {
    if (step->second.last_named >= oldest) {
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
