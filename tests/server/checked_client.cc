#include "tests/server/checked_client.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "backend/kv_format.h"
#include "backend/numeric.h"
#include "backend/reference/exact_row.h"
#include "client/moves.h"
#include "util/status_macros.h"

namespace quire {
namespace {

uint64_t Mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9E3779B97F4A7C15;
  return state ^ (state >> 29);
}

// Multiples of 1/16 from -2 to 2, which every type that travels holds exactly.
std::vector<float> Noise(uint64_t seed, size_t count) {
  std::vector<float> values(count);
  for (float& value : values) {
    seed = Mix(seed, 1);
    value = static_cast<float>(static_cast<int>(seed >> 58) - 32) / 16;
  }
  return values;
}

float SinkOf(int32_t layer, int32_t head) { return static_cast<float>(layer + head) / 2; }

void Append(DType type, const std::vector<float>& values, std::string& bytes) {
  const size_t end = bytes.size();
  bytes.resize(end + values.size() * SizeOf(type));
  StoreElements(type, values, bytes.data() + end);
}

std::vector<float> Load(DType type, const std::string& bytes) {
  std::vector<float> values(bytes.size() / SizeOf(type));
  if (!values.empty()) LoadElements(type, bytes.data(), values);
  return values;
}

TensorSource View(const std::string& bytes) {
  return {.bytes = {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()}};
}

}  // namespace

Tokens Count(int32_t count, int32_t first) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

LayerTensors LayerData::Inline() const {
  return {.query = View(query), .key = View(key), .value = View(value), .return_lse = true};
}

struct CheckedClient::TokenRows {
  std::vector<float> query;  // Only for the added tokens.
  std::vector<float> key;
  std::vector<float> value;
};

CheckedClient::CheckedClient(ClientSession& session, const ModelShape& model, float fp8_scale)
    : session_(session), model_(model), fp8_scale_(fp8_scale) {}

float CheckedClient::ScaleOf(const AttentionConfig& config, int32_t kv_head) const {
  return FormatOf(config).takes_scales() ? fp8_scale_ * static_cast<float>(1 + kv_head) : 1;
}

absl::Status CheckedClient::Configure() {
  for (const int32_t layer : model_.AttentionLayers()) {
    const ModelGroup& group = model_.GroupOf(layer);
    const AttentionConfig& config = group.config;
    v1::ConfigureLayer parameters;
    parameters.set_layer(layer);
    for (int32_t head = 0; group.has_sinks && head < config.query_heads; ++head) {
      parameters.mutable_scores()->add_sinks(SinkOf(layer, head));
    }
    const bool scaled = FormatOf(config).takes_scales() && model_.KeysOf(layer) == layer;
    for (int32_t head = 0; scaled && head < config.kv_heads; ++head) {
      parameters.add_key_scales(ScaleOf(config, head));
      if (!config.latent) parameters.add_value_scales(ScaleOf(config, head));
    }
    session_.ConfigureLayer(parameters);
  }
  return session_.WaitAll();
}

absl::StatusOr<int32_t> CheckedClient::Admit(uint64_t sequence, const Tokens& prompt,
                                             const std::string& salt,
                                             absl::Span<const v1::Content> content) {
  QUIRE_ASSIGN_OR_RETURN(const auto response,
                         session_.Wait(session_.Admit(sequence, prompt, salt, content)));
  const int32_t cached = response.admitted().cached_tokens();
  sequences_[sequence] = {prompt.begin(), prompt.begin() + cached};
  return cached;
}

absl::StatusOr<int32_t> CheckedClient::Prefill(uint64_t sequence, const Tokens& prompt) {
  QUIRE_ASSIGN_OR_RETURN(const int32_t cached, Admit(sequence, prompt));
  QUIRE_RETURN_IF_ERROR(Step({{sequence, Tokens(prompt.begin() + cached, prompt.end())}}));
  return cached;
}

absl::Status CheckedClient::Fork(uint64_t parent, uint64_t child) {
  QUIRE_RETURN_IF_ERROR(session_.Wait(session_.Fork(parent, child)).status());
  sequences_[child] = sequences_.at(parent);
  return absl::OkStatus();
}

absl::Status CheckedClient::Truncate(uint64_t sequence, int32_t length) {
  QUIRE_RETURN_IF_ERROR(session_.Wait(session_.Truncate(sequence, length)).status());
  sequences_.at(sequence).resize(length);
  return absl::OkStatus();
}

absl::Status CheckedClient::Free(uint64_t sequence) {
  sequences_.erase(sequence);
  return session_.Wait(session_.Free(sequence)).status();
}

absl::StatusOr<std::string> CheckedClient::Export(uint64_t sequence) {
  std::string bytes;
  QUIRE_RETURN_IF_ERROR(ExportSequence(session_, sequence, [&](std::string_view piece) {
    bytes += piece;
    return absl::OkStatus();
  }));
  return bytes;
}

absl::Status CheckedClient::Import(uint64_t sequence, const std::string& bytes, Tokens tokens) {
  std::string_view unsent = bytes;
  QUIRE_ASSIGN_OR_RETURN(const int32_t length,
                         ImportSequence(session_, sequence, /*max_message_bytes=*/4000,
                                        [&] { return std::exchange(unsent, {}); }));
  if (length != std::ssize(tokens)) return absl::DataLossError("the import has the wrong length");
  sequences_[sequence] = std::move(tokens);
  return absl::OkStatus();
}

absl::Status CheckedClient::Speculate(uint64_t sequence, const Tokens& drafts) {
  const uint64_t step = ++last_step_;
  const Batch rejected = {{sequence, {drafts.at(0), drafts.at(1)}}};
  const Batch accepted = {{sequence, {drafts.at(0), drafts.at(2)}}};
  const auto second_half = [](const std::string& rows) { return rows.substr(rows.size() / 2); };
  absl::Status status =
      session_.Wait(session_.BeginStep(step, {{sequence, drafts, {0b1, 0b11, 0b101}}})).status();
  for (const int32_t layer : model_.AttentionLayers()) {
    LayerData data = Inputs(rejected, layer);
    const LayerData other = Inputs(accepted, layer);
    data.query += second_half(other.query);
    data.key += second_half(other.key);
    data.value += second_half(other.value);
    const auto response = session_.Wait(session_.Attend(step, layer, data.Inline()));
    status.Update(response.status());
    if (!status.ok()) break;
    const std::string& rows = response->attended().output().data();
    const size_t row = rows.size() / 3;
    status.Update(Check(rejected, layer, rows.substr(0, 2 * row)));
    status.Update(Check(accepted, layer, rows.substr(0, row) + rows.substr(2 * row)));
  }
  if (status.ok()) status = session_.Wait(session_.CommitPaths(step, {{0, 2}})).status();
  if (!status.ok()) {
    session_.Wait(session_.Abort(step)).IgnoreError();  // It may never have begun.
    return status;
  }
  Tokens& held = sequences_.at(sequence);
  held.insert(held.end(), {drafts[0], drafts[2]});
  return absl::OkStatus();
}

Ticket CheckedClient::Begin(uint64_t step, const Batch& batch) {
  std::vector<SessionEntry> entries;
  for (const auto& [sequence, tokens] : batch) entries.push_back({sequence, tokens});
  return session_.BeginStep(step, entries);
}

absl::Status CheckedClient::Step(const Batch& batch, int32_t keep) {
  const uint64_t step = ++last_step_;
  const Ticket begun = Begin(step, batch);
  std::map<int32_t, Ticket> layers;
  for (const int32_t layer : model_.AttentionLayers()) {
    layers[layer] = session_.Attend(step, layer, Inputs(batch, layer).Inline());
  }
  const Ticket committed = session_.Commit(step, Tokens(keep < 0 ? 0 : batch.size(), keep));

  absl::Status status = session_.Wait(begun).status();
  outputs_.clear();
  for (const auto& [layer, ticket] : layers) {
    const absl::StatusOr<v1::SessionResponse> response = session_.Wait(ticket);
    status.Update(response.status());
    if (!status.ok()) continue;
    const v1::AttendResponse& result = response->attended();
    outputs_ += result.output().data();
    status = result.lse().data().empty()
                 ? absl::DataLossError("the LSE is missing")
                 : Check(batch, layer, result.output().data(), result.lse().data());
  }
  status.Update(session_.Wait(committed).status());
  if (!status.ok()) {
    session_.Wait(session_.Abort(step)).IgnoreError();  // It may never have begun.
    return status;
  }
  for (const auto& [sequence, tokens] : batch) {
    Tokens& held = sequences_.at(sequence);
    held.insert(held.end(), tokens.begin(), keep < 0 ? tokens.end() : tokens.begin() + keep);
  }
  return absl::OkStatus();
}

std::vector<CheckedClient::TokenRows> CheckedClient::RowsOf(uint64_t sequence, const Tokens& added,
                                                            int32_t layer) const {
  const AttentionConfig& config = model_.GroupOf(layer).config;
  Tokens tokens = sequences_.at(sequence);
  const size_t held = tokens.size();
  tokens.insert(tokens.end(), added.begin(), added.end());
  std::vector<TokenRows> rows;
  uint64_t prefix = Mix(7, model_.KeysOf(layer) + 100);
  for (const int32_t token : tokens) {
    prefix = Mix(prefix, token + 1);
    rows.push_back(
        {Noise(Mix(prefix, 2), rows.size() < held ? 0 : config.query_heads * config.key_dim),
         Noise(Mix(prefix, 3), config.kv_heads * config.key_dim),
         Noise(Mix(prefix, 4), config.latent ? 0 : config.kv_heads * config.value_dim)});
  }
  return rows;
}

LayerData CheckedClient::Inputs(const Batch& batch, int32_t layer) const {
  const DType type = model_.GroupOf(layer).config.query_type;
  LayerData data;
  for (const auto& [sequence, added] : batch) {
    for (const TokenRows& token : RowsOf(sequence, added, layer)) {
      if (token.query.empty()) continue;
      Append(type, token.query, data.query);
      if (model_.KeysOf(layer) != layer) continue;
      Append(type, token.key, data.key);
      Append(type, token.value, data.value);
    }
  }
  return data;
}

absl::Status CheckedClient::Check(const Batch& batch, int32_t layer, const std::string& output,
                                  const std::string& lse) const {
  const ModelGroup& group = model_.GroupOf(layer);
  const AttentionConfig& config = group.config;
  const std::vector<float> outputs = Load(config.query_type, output);
  const std::vector<float> lses = Load(DType::kFloat32, lse);
  size_t row_count = 0;
  for (const auto& [sequence, added] : batch) row_count += added.size() * config.query_heads;
  if (outputs.size() != row_count * config.value_dim ||
      (!lse.empty() && lses.size() != row_count)) {
    return absl::DataLossError("a result has the wrong size");
  }

  const auto store = [&](std::vector<float>& values, int32_t dim) {
    for (int32_t i = 0; i < std::ssize(values); ++i) {
      values[i] = RoundTo(config.kv_type, values[i] / ScaleOf(config, i / dim));
    }
  };
  size_t row = 0;
  for (const auto& [sequence, added] : batch) {
    std::vector<TokenRows> rows = RowsOf(sequence, added, layer);
    for (TokenRows& token : rows) {
      store(token.key, config.key_dim);
      store(token.value, config.value_dim);
    }
    for (int64_t position = std::ssize(rows) - std::ssize(added); position < std::ssize(rows);
         ++position) {
      const int64_t first =
          config.window.left < 0 ? 0 : std::max<int64_t>(0, position - config.window.left);
      for (int32_t head = 0; head < config.query_heads; ++head, ++row) {
        const int32_t kv_head = head / (config.query_heads / config.kv_heads);
        std::vector<const float*> keys;
        std::vector<const float*> values;
        for (int64_t j = first; j <= position; ++j) {
          keys.push_back(&rows[j].key[kv_head * config.key_dim]);
          values.push_back(config.latent ? keys.back()
                                         : &rows[j].value[kv_head * config.value_dim]);
        }
        const RowProblem problem = {
            .query = std::span(rows[position].query).subspan(head * config.key_dim, config.key_dim),
            .keys = keys,
            .values = values,
            .value_dim = config.value_dim,
            .scale = group.scale * ScaleOf(config, kv_head),
            .value_scale = ScaleOf(config, kv_head),
            .soft_cap = group.soft_cap,
            .sink = group.has_sinks ? std::optional<double>(SinkOf(layer, head)) : std::nullopt};
        const RowVerdict verdict =
            JudgeRow(problem, config.query_type,
                     std::span(outputs).subspan(row * config.value_dim, config.value_dim),
                     lses.empty() ? std::nullopt : std::optional(lses[row]));
        if (!verdict.ok()) {
          return absl::DataLossError(
              absl::StrFormat("layer %d, sequence %d, position %d, head %d is wrong: error %g",
                              layer, sequence, position, head, verdict.error));
        }
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace quire
