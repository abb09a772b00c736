// The JSON that the harness writes, and the recorded peers that it reads. These functions share a
// file because the JSON library is slow to compile.

#include <cmath>
#include <nlohmann/json.hpp>

#include "bench/harness/built_in.h"
#include "bench/harness/gpu_features.h"
#include "bench/harness/peers.h"
#include "bench/harness/result.h"
#include "bench/harness/roofline.h"
#include "quire/dtype.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

// Further digits are noise, and would make committed results harder to read.
Json Figure(std::optional<double> value) {
  if (!value || !std::isfinite(*value)) return nullptr;
  if (*value == 0) return 0.0;
  const double scale = std::pow(10, std::max(0.0, 4 - std::floor(std::log10(std::abs(*value)))));
  return std::round(*value * scale) / scale;
}

Json Header(const char* schema, const RunInfo& run) {
  const BackendOptions& options = run.backend_options;
  Json without = Json::array();
  for (const auto& [name, member] : kGpuFeatures) {
    if (options.without.*member) without.push_back(name);
  }
  return {{"schema", schema},
          {"device", run.device},
          {"backend", run.backend},
          {"commit", run.commit},
          {"settings",
           {{"quick", run.quick},
            {"dtype", run.dtype ? Json(DTypeName(*run.dtype)) : nullptr},
            {"kv_limit", run.kv_limit},
            {"kv_splits", options.kv_splits},
            {"threads", options.threads},
            {"force_sm80", options.force_sm80},
            {"without", without},
            {"max_shared_bytes", options.max_shared_bytes}}}};
}

Json ToJson(const CaseResult& result) {
  Json json = {{"name", result.name}, {"suite", result.suite}};
  if (!result.baseline.empty()) json["baseline"] = result.baseline;
  if (!result.skipped.empty()) json["skipped"] = result.skipped;
  if (!result.failed.empty()) json["failed"] = result.failed;
  if (!result.measured()) return json;
  if (result.as_step) json["as_step"] = true;
  json["us"] = Figure(result.us);
  json["schedule_us"] = Figure(result.schedule_us);
  json["gb_per_s"] = Figure(result.gb_per_s);
  json["tflop_per_s"] = Figure(result.tflop_per_s);
  json["workspace_bytes"] = result.workspace_bytes;
  json["kernel"] = result.kernel;
  if (result.check) {
    json["error"] = Figure(result.check->error);
    json["ok"] = result.check->ok;
  }
  if (result.recorded_peer) {
    json["recorded_peer"] = result.recorded_peer->peer;
    json["recorded_peer_us"] = result.recorded_peer->us;
  }
  return json;
}

Json ToJson(const RooflineCurve& curve) {
  Json points = Json::array();
  for (const RooflinePoint& point : curve.points) {
    points.push_back(ToJson(point.result));
    points.back()["block"] = point.block;
  }
  return {{"shape", curve.shape.Name()},
          {"length", curve.length},
          {"predicted_knee", Figure(curve.predicted_knee)},
          {"measured_knee", Figure(curve.measured_knee)},
          {"free_tokens", Figure(curve.free_tokens)},
          {"points", points}};
}

std::string Dump(const Json& json) {
  return json.dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::map<std::string, PeerTime> BestRecordedPeers(std::string_view device_name) {
  // The H100's PCIe and NVL cards, and the GH200, are other machines under similar names.
  const char* table = device_name == "NVIDIA H200"             ? built_in::kH200Peers
                      : device_name == "NVIDIA H100 80GB HBM3" ? built_in::kH100Peers
                                                               : "[]";
  std::map<std::string, PeerTime> best;
  for (const Json& recorded : Json::parse(table)) {
    PeerTime& fastest = best[recorded["name"].get<std::string>()];
    for (const auto& [peer, us] : recorded["us"].items()) {
      if (fastest.peer.empty() || us.get<double>() < fastest.us) fastest = {peer, us.get<double>()};
    }
  }
  return best;
}

std::string BenchJson(const RunInfo& run, const std::vector<CaseResult>& results) {
  Json json = Header("quire.bench/1", run);
  Json& list = json["results"] = Json::array();
  for (const CaseResult& result : results) list.push_back(ToJson(result));
  return Dump(json);
}

std::string RooflineJson(const RunInfo& run, const Roofline& roofline) {
  Json json = Header("quire.roofline/1", run);
  json["peak_gb_per_s"] = Figure(roofline.peaks.gb_per_s);
  json["peak_tflop_per_s"] = Figure(roofline.peaks.tflop_per_s);
  json["curves"] = Json::array();
  for (const RooflineCurve& curve : roofline.curves) json["curves"].push_back(ToJson(curve));
  json["fits"] = Json::array();
  for (const LengthFit& fit : roofline.fits) {
    json["fits"].push_back({{"shape", fit.shape.Name()},
                            {"block", fit.block},
                            {"fixed_us", Figure(fit.fixed_us)},
                            {"ns_per_key", Figure(fit.ns_per_key)},
                            {"r_squared", Figure(fit.r_squared)}});
  }
  return Dump(json);
}

}  // namespace quire
