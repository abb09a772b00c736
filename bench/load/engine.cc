#include "bench/load/engine.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"

namespace quire::load {
namespace {

constexpr double kLongestSleep = 0.05;  // So that an interruption is seen.
constexpr double kLongestBackoff = 0.02;
constexpr int kSampledDecodes = 64;  // One in so many.
constexpr int kSampledHeads = 2;

}  // namespace

Engine::Engine(const StandInModel& model, Connection& connection, RequestPool& pool,
               EngineOptions options, uint64_t seed)
    : model_(model),
      connection_(connection),
      pool_(pool),
      options_(std::move(options)),
      random_(seed),
      free_slots_(options_.concurrency, 0.0),
      budget_(options_.token_budget) {}

void Engine::Run() {
  while (connection_.health().ok() && !interrupted()) {
    FormBatch();
    if (!chunks_.empty()) {
      Step();
    } else if (waiting_.empty()) {
      const std::optional<double> arrival = pool_.NextArrival();
      if (!arrival) break;
      if (options_.concurrency > 0) continue;
      if (options_.longest_idle) pool_.SkipIdleTime(*options_.longest_idle);
      pool_.Sleep(std::min(*arrival - pool_.Now(), kLongestSleep));
    }
  }
  for (const Sequence& sequence : running_) Free(sequence);
}

int32_t Engine::KnownTokens(const Sequence& sequence) const {
  return std::max(pool_.request(sequence.index).input_tokens, sequence.furthest + 1);
}

// ---- Admission ----

std::optional<Engine::Sequence> Engine::NextWaiting() {
  if (!waiting_.empty()) {
    const Sequence sequence = waiting_.front();
    waiting_.pop_front();
    return sequence;
  }
  const bool closed_loop = options_.concurrency > 0;
  if (closed_loop && free_slots_.empty()) return std::nullopt;
  const double now = pool_.Now();
  const std::optional<size_t> index =
      pool_.Take(closed_loop ? std::numeric_limits<double>::infinity() : now);
  if (!index) return std::nullopt;
  Outcome& outcome = pool_.outcome(*index);
  outcome.scheduled = closed_loop ? free_slots_.front() : pool_.request(*index).arrival;
  outcome.sent = now;
  if (closed_loop) free_slots_.pop_front();
  return Sequence{.index = *index};
}

bool Engine::AdmitNext() {
  if ((full_ && !running_.empty()) || std::ssize(running_) >= options_.max_batch) return false;
  full_ = false;
  std::optional<Sequence> sequence = NextWaiting();
  if (!sequence) return false;
  const int32_t known = KnownTokens(*sequence);
  tokens_.clear();
  pool_.request(sequence->index).AppendTokens(0, known, tokens_);
  const absl::StatusOr<int32_t> cached = connection_.Admit(sequence->index, tokens_, options_.salt);
  if (absl::IsResourceExhausted(cached.status())) {
    Defer(*sequence, cached.status());
  } else if (!cached.ok()) {
    End(*sequence, cached.status());
  } else if (*cached < 0 || *cached >= known) {
    connection_.Free(sequence->index);
    End(*sequence, absl::InternalError(absl::StrFormat(
                       "the server claims %d cached tokens of a prompt of %d", *cached, known)));
  } else {
    if (sequence->furthest == 0) pool_.outcome(sequence->index).cached_tokens = *cached;
    sequence->length = *cached;
    sequence->stepped = false;
    running_.push_back(*sequence);
    pool_.NoteHeld(1);
    return true;
  }
  return false;
}

void Engine::Defer(const Sequence& sequence, const absl::Status& refusal) {
  if (running_.empty()) {
    // Only another client can make room. Trying again before one of its requests ends would take
    // the pages that it needs to get there. The pause is random so that two do not keep colliding.
    const double since = std::max(pool_.last_progress(), *pool_.outcome(sequence.index).scheduled);
    if (pool_.held() == 0 && pool_.Now() - since >= options_.patience) {
      return End(sequence, refusal);
    }
    const int64_t ended = pool_.ended();
    do {
      pool_.Sleep(std::uniform_real_distribution(0.0, kLongestBackoff)(random_));
    } while (pool_.held() > 0 && pool_.ended() == ended);
  }
  waiting_.push_front(sequence);
  full_ = true;
}

void Engine::Free(const Sequence& sequence) {
  connection_.Free(sequence.index);
  pool_.NoteHeld(-1);
}

void Engine::End(const Sequence& sequence, absl::Status status) {
  pool_.End(sequence.index, std::move(status));
  if (options_.concurrency > 0) free_slots_.push_back(pool_.outcome(sequence.index).finished);
  full_ = false;
}

// ---- Steps ----

void Engine::FormBatch() {
  chunks_.clear();
  // Prompts are served in order, so those that are decoding come first.
  for (int32_t left = budget_; left > 0 && (chunks_.size() < running_.size() || AdmitNext());) {
    const Sequence& sequence = running_[chunks_.size()];
    const int32_t count = std::min(KnownTokens(sequence) - sequence.length, left);
    chunks_.push_back({sequence.index, &pool_.request(sequence.index), sequence.length, count});
    left -= count;
  }
  tokens_.clear();
  for (const Chunk& chunk : chunks_) {
    chunk.request->AppendTokens(chunk.begin, chunk.begin + chunk.count, tokens_);
  }
  const TokenId* next = tokens_.data();
  for (Chunk& chunk : chunks_) {
    chunk.tokens = {next, static_cast<size_t>(chunk.count)};
    next += chunk.count;
  }
}

void Engine::Step() {
  absl::Status status = connection_.BeginStep(chunks_);
  if (absl::IsResourceExhausted(status)) return MakeRoom(status);
  const size_t first_sample = samples_.size();
  if (status.ok()) {
    if (options_.check) ChooseSamples();
    status = connection_.FinishStep(chunks_, absl::MakeSpan(samples_).subspan(first_sample));
  }
  budget_ = options_.token_budget;
  if (!status.ok()) {
    samples_.resize(first_sample);
    return FailBatch(status);
  }
  ++steps_;
  if (options_.step_overhead > 0) pool_.Sleep(options_.step_overhead);
  Advance();
}

void Engine::Advance() {
  const double now = pool_.Now();
  bool progress = false;
  for (size_t slot = 0; slot < chunks_.size(); ++slot) {
    Sequence& sequence = running_[slot];
    const Request& request = *chunks_[slot].request;
    sequence.length += chunks_[slot].count;
    sequence.stepped = true;
    if (sequence.length <= sequence.furthest) continue;
    progress = true;
    sequence.furthest = sequence.length;
    if (sequence.length == request.input_tokens) pool_.outcome(sequence.index).first_token = now;
    if (sequence.length == request.length()) {
      End(sequence, absl::OkStatus());
      Free(sequence);
    }
  }
  if (progress) pool_.NoteProgress();
  std::erase_if(running_, [this](const Sequence& sequence) {
    return sequence.length == pool_.request(sequence.index).length();
  });
}

void Engine::MakeRoom(const absl::Status& refusal) {
  if (running_.size() == 1 && pool_.held() == 1 && chunks_[0].count > 1) {
    // A windowed group gives pages back after each step, so a shorter chunk may fit.
    budget_ = chunks_[0].count / 2;
    full_ = true;
    return;
  }
  budget_ = options_.token_budget;
  const Sequence newest = running_.back();
  running_.pop_back();
  Free(newest);
  if (newest.stepped) ++pool_.outcome(newest.index).preemptions;
  Defer(newest, refusal);
}

void Engine::FailBatch(const absl::Status& status) {
  for (size_t slot = 0; slot < chunks_.size(); ++slot) {
    End(running_[slot], status);
    Free(running_[slot]);
  }
  running_.erase(running_.begin(), running_.begin() + std::ssize(chunks_));
}

void Engine::ChooseSamples() {
  const auto draw = [this](int32_t count) { return static_cast<int32_t>(random_() % count); };
  const int32_t layer = model_.layers()[draw(static_cast<int32_t>(model_.layers().size()))];
  const int32_t heads = model_.GroupOf(layer).config.query_heads;
  int32_t first_row = 0;
  for (size_t slot = 0; slot < chunks_.size(); ++slot) {
    const Chunk& chunk = chunks_[slot];
    const auto sample = [&](int32_t offset) {
      for (int count = 0; count < kSampledHeads; ++count) {
        samples_.push_back({.request = chunk.request,
                            .position = chunk.begin + offset,
                            .layer = layer,
                            .head = draw(heads),
                            .row = first_row + offset});
      }
    };
    const int32_t end = chunk.begin + chunk.count;
    // The first token after a hit sees the cached pages and nothing else.
    if (!running_[slot].stepped && chunk.begin > 0) sample(0);
    if (end == chunk.request->input_tokens || end == chunk.request->length()) {
      sample(chunk.count - 1);
    }
    if (chunk.count > 1 || draw(kSampledDecodes) == 0) sample(draw(chunk.count));
    first_row += chunk.count;
  }
}

}  // namespace quire::load
