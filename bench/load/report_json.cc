#include <cmath>
#include <nlohmann/json.hpp>

#include "bench/load/report.h"

namespace quire::load {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kSchema = "quire.load/1";

// The digits beyond these are noise.
Json ToJson(double value) { return std::round(value * 1e6) / 1e6; }
Json ToJson(int64_t value) { return value; }
Json ToJson(const Percentiles& figures) {
  return {{"p50", ToJson(figures.p50)},
          {"p90", ToJson(figures.p90)},
          {"p99", ToJson(figures.p99)},
          {"max", ToJson(figures.max)}};
}

template <typename Value>
Json ToJson(const std::optional<Value>& value) {
  return value ? ToJson(*value) : Json();
}

void AddSummary(const Summary& summary, Json& json) {
  json["requests"] = {{"total", summary.total},
                      {"succeeded", summary.succeeded},
                      {"failed", summary.failed},
                      {"skipped", summary.skipped.count}};
  json["failures"] = Json::object();
  for (const auto& [status, tally] : summary.failures) json["failures"][status] = tally.count;
  json["input_tokens"] = summary.input_tokens;
  json["output_tokens"] = summary.output_tokens;
  json["cached_tokens"] = summary.cached_tokens;
  json["hit_rate"] = ToJson(summary.hit_rate());
  json["host_cached_tokens"] = summary.host_cached_tokens;
  json["prefix_data"] = summary.has_prefixes;
  json["cache_bytes"] = ToJson(summary.cache_bytes);
  json["host_cache_bytes"] = summary.host_cache_bytes;
  json["held_bytes"] = ToJson(summary.held_bytes);
  json["checked_rows"] = summary.checked_rows;
  json["wrong_rows"] = summary.wrong_rows.count;
  json["steps"] = summary.steps;
  json["preemptions"] = summary.preemptions;
  json["peak_pages"] = ToJson(summary.peak_pages);
  json["seconds"] = ToJson(summary.seconds);
  json["skipped_seconds"] = ToJson(summary.skipped_seconds);
  json["tokens_per_s"] = ToJson(summary.PerSecond(summary.input_tokens + summary.output_tokens));
  json["output_tokens_per_s"] = ToJson(summary.PerSecond(summary.output_tokens));
  json["offered_rate"] = ToJson(summary.offered_rate);
  json["sent_rate"] = ToJson(summary.sent_rate);
  json["achieved_rate"] = ToJson(summary.PerSecond(summary.succeeded));
  json["ttft_ms"] = ToJson(summary.ttft);
  json["tpot_ms"] = ToJson(summary.tpot);
  json["latency_ms"] = ToJson(summary.latency);
  json["send_lag_ms"] = ToJson(summary.send_lag);
}

Json ToJson(const Sweep& sweep) {
  Json trials = Json::array();
  for (const Trial& trial : sweep.trials) {
    trials.push_back({{"rate", ToJson(trial.rate)},  // Infinity is written as null.
                      {"met", trial.met},
                      {"ttft_ms", ToJson(trial.summary.ttft)},
                      {"tpot_ms", ToJson(trial.summary.tpot)}});
  }
  return {{"max_ttft_ms", sweep.objective.ttft},
          {"max_tpot_ms", sweep.objective.tpot},
          {"best_rate", sweep.best ? ToJson(sweep.trials[*sweep.best].rate) : Json()},
          {"trials", trials}};
}

}  // namespace

std::string ReportJson(const Setup& setup, const Summary& summary, const Series& series) {
  Json json = {{"schema", kSchema}, {"commit", setup.commit}};
  if (!setup.backend.empty()) {
    json["device"] = setup.device;
    json["backend"] = setup.backend;
  }
  Json& settings = json["settings"] = Json::object();
  for (const auto& [name, value] : setup.settings) {
    settings[name] = std::visit([](const auto& held) { return Json(held); }, value);
  }
  AddSummary(summary, json);
  if (series.sweep != nullptr) json["sweep"] = ToJson(*series.sweep);
  for (const Summary& size : series.sizes) AddSummary(size, json["sizes"].emplace_back());
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace quire::load
