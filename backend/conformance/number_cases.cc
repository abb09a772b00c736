// Numbers that strain a kernel's arithmetic: tiny weights, long sums and NaN.

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"

namespace quire::conformance {
namespace {

// The row is made of weights that are subnormal in fp16, and must keep fp32's accuracy.
void AddTinyWeights(CaseList& list) {
  AttentionConfig config = Gqa(4, 1, 128);
  config.query_type = DType::kFloat32;
  for (const int nats : {10, 18}) {
    Scenario s = {.config = config, .first_key_lead = static_cast<float>(nats), .value_mean = 1};
    const std::string name = absl::StrCat("Fp32BehindAKey", nats, "NatsAhead");
    s.sequences = Uniform(1, {8192, 3000});
    list.Add(name, s);
    s.kv_splits = 1;
    list.Add(name + "InOnePiece", s);
    s.sequences = {{40, 4096}};
    list.Add(name + "Chunk", s);
  }
}

// Values of one sign make the sums grow, so that truncating them errs in one direction.
void AddLongSums(CaseList& list) {
  Scenario s = {.config = Gqa(1, 1, 64),
                .sequences = {{130, 1 << 20}},
                .scores = Scores::kFlat,
                .value_mean = 2,
                .kv_splits = 1};
  list.Add("Fp16PrefillOverAMillionKeys", s);
  s.config.batch_invariant = true;
  list.Add("Fp16PrefillOverAMillionKeysInvariant", s);
}

void AddStoredNans(CaseList& list) {
  for (auto [name, scenario] : Workloads()) {
    scenario.config.kv_type = DType::kFloat8E4M3;
    const Sequence& first = scenario.sequences[0];
    // Of several queries, the earlier ones do not see it.
    const int position = first.q_len == 1 ? first.kv_len / 2 : first.kv_len - 1 - (first.q_len / 2);
    for (const uint8_t byte : {0x7F, 0xFF}) {
      const char* sign = byte == 0xFF ? "Negative" : "";
      scenario.nan = {.position = position, .byte = byte};
      list.Add(absl::StrCat(name, "_", sign, "NanInAnFp8Key"), scenario);
      if (scenario.config.latent) continue;
      scenario.nan->in_value = true;
      list.Add(absl::StrCat(name, "_", sign, "NanInAnFp8Value"), scenario);
    }
  }
}

}  // namespace

void AddNumberCases(CaseList& list) {
  for (const auto add : {AddTinyWeights, AddLongSums, AddStoredNans}) add(list);
}

}  // namespace quire::conformance
