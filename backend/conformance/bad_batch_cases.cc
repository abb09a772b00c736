// Bad lengths, offsets and page ids. A host backend refuses the batch. Any other cannot see the
// values in time: it gives the sequences concerned NaN, appends nothing for them, computes the
// rest, and returns the error from a later call.

#include <array>
#include <span>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/options.h"
#include "backend/conformance/trial.h"
#include "quire/validation.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

using Form = PageTableForm;

// Every batch has four sequences, of which the third has the most queries and keys.
constexpr int kSequences = 4;
constexpr int kFirst = 0;
constexpr int kLongest = 2;
constexpr int kLast = 3;
constexpr int64_t kHuge = 1 << 24;

// Changes the values of a batch where they lie on the device.
class Spoiler {
 public:
  Spoiler(const Trial& trial, DeviceMemory& memory)
      : config_(trial.scenario().config), trial_(trial), memory_(memory) {}

  const Batch& batch() const { return trial_.batch(); }
  const PageTable& table() const { return batch().pages; }
  int64_t num_pages() const { return trial_.args().cache.num_pages; }

  int64_t Get(IndexArray array, int64_t index) const {
    const std::vector<std::byte> bytes = memory_.Read(Address(array, index), Width(array));
    array.data = bytes.data();
    return array[0];
  }

  void Set(IndexArray array, int64_t index, int64_t value) const {
    const auto narrow = static_cast<int32_t>(value);
    memory_.Write(Address(array, index), array.is_int64 ? std::as_bytes(std::span(&value, 1))
                                                        : std::as_bytes(std::span(&narrow, 1)));
  }

  void Add(IndexArray array, int64_t index, int64_t change) const {
    Set(array, index, Get(array, index) + change);
  }

  // Makes the third offset fall below the second.
  void Descend(IndexArray offsets) const { Set(offsets, 2, Get(offsets, 1) - 1); }

  // The keys that the table has room for in a sequence.
  int64_t Room(int s) const {
    const int64_t entries =
        table().offsets ? Get(table().offsets, s + 1) - Get(table().offsets, s) : table().width;
    const bool of_tokens = table().holds_slots || config_.table_form == Form::kRagged;
    return of_tokens ? entries : entries * config_.page_size;
  }

  // Sets the entry for the page that lies `percent` of the way through a sequence's keys.
  void SetPage(int s, int percent, int64_t id) const {
    const int64_t per_page = table().holds_slots ? config_.page_size : 1;
    const int64_t key = int64_t{trial_.scenario().sequences[s].kv_len - 1} * percent / 100;
    const int64_t row = table().rows ? Get(table().rows, s) : s;
    const int64_t entry = (table().offsets ? Get(table().offsets, s) : row * table().row_stride) +
                          (key / config_.page_size * per_page);
    if (table().entries) return Set(table().entries, entry, id * per_page);
    const bool of_values = percent == 100 && !config_.latent;
    Set(reinterpret_cast<const int64_t*>(of_values ? table().value_pages : table().key_pages),
        entry, 0);
  }

 private:
  static int64_t Width(IndexArray array) { return array.is_int64 ? 8 : 4; }
  static std::byte* Address(IndexArray array, int64_t index) {
    return static_cast<std::byte*>(const_cast<void*>(array.data)) + (index * Width(array));
  }

  const AttentionConfig& config_;
  const Trial& trial_;
  DeviceMemory& memory_;
};

using Spoil = const Spoiler&;

struct Fault {
  const char* name;
  const char* field;  // That the error names.
  std::vector<int> refused;
  void (*spoil)(Spoil) = [](Spoil) {};
  void (*prepare)(Scenario&) = [](Scenario&) {};  // Gives the batch what `spoil` needs.
};

std::vector<int> All() { return {0, 1, 2, 3}; }

void UseQueryLengths(Scenario& s) { s.query_index = QueryIndex::kLengths; }

void ExceedMaxQueryLen(Scenario& s) {
  const int limit = s.LongestQuery();
  s.sequences[kLongest].q_len = limit + 2;
  s.limits = {kSequences, static_cast<int>(TokenRows(s).count), limit,
              s.sequences[kLongest].kv_len};
}

void ExceedTree(Scenario& s) {
  s.tree_mask = true;
  Reconcile(s);
  s.sequences[kLongest].q_len = kMaxTreeTokens + 1;
}

// These do not depend on the form of the table.
std::vector<Fault> QueryFaults() {
  return {
      {"QueryOffsetsDescend", "q_offsets", All(), [](Spoil b) { b.Descend(b.batch().q_offsets); }},
      {"QueryOffsetNegative", "q_offsets", All(),
       [](Spoil b) { b.Set(b.batch().q_offsets, 0, -2); }},
      {"QueryOffsetBeyondTokens", "q_offsets", All(),
       [](Spoil b) { b.Add(b.batch().q_offsets, kSequences, kHuge); }},
      {"QueryLengthNegative",
       "q_lens",
       {kLongest},
       [](Spoil b) { b.Set(b.batch().q_lens, kLongest, -1); },
       UseQueryLengths},
      {"QueryLengthBeyondRows",
       "q_lens",
       {kLongest},
       [](Spoil b) { b.Add(b.batch().q_lens, kLongest, 1); },
       UseQueryLengths},
      {"QueryLengthBeyondLimit", "max_query_len", {kLongest}, [](Spoil) {}, ExceedMaxQueryLen},
      {"QueryLengthBeyondTree", "tree_mask", {kLongest}, [](Spoil) {}, ExceedTree},
      {"KeysNegative", "kv_lens", {kFirst}, [](Spoil b) { b.Set(b.batch().kv_lens, kFirst, -5); }},
      {"KeysBeyondInt32",
       "kv_lens",
       {kLongest},
       [](Spoil b) { b.Add(b.batch().kv_lens, kLongest, int64_t{1} << 32); },
       [](Scenario& s) { s.int64_indices = true; }},
      {"KeyStartNegative",
       "kv_starts",
       {kLongest},
       [](Spoil b) { b.Set(b.batch().kv_starts, kLongest, -1); },
       [](Scenario& s) { s.sequences[kLast].kv_start = 1; }},
      {"KeysOfAnotherShare",
       "total_lens",
       {kLongest},
       [](Spoil b) { b.Add(b.batch().shard.total_lens, kLongest, 2); },
       [](Scenario& s) {
         s.shard = {.rank = 1, .world_size = 2};
         Reconcile(s);
       }},
  };
}

std::vector<Fault> TableFaults(const Scenario& s) {
  const Form form = s.config.table_form;
  std::vector<Fault> faults = {{"KeysBeyondTable", "kv_lens", {kLongest}, [](Spoil b) {
                                  b.Set(b.batch().kv_lens, kLongest, b.Room(kLongest) + 1);
                                }}};
  const auto add = [&](bool applies, std::initializer_list<Fault> more) {
    if (applies) faults.insert(faults.end(), more);
  };
  const char* entries = form == Form::kPointers ? "_pages" : "pages.entries";
  add(form != Form::kRagged,
      {{"FirstPageNegative", entries, {kFirst}, [](Spoil b) { b.SetPage(kFirst, 0, -1); }},
       {"MiddlePageHuge", entries, {kLongest}, [](Spoil b) { b.SetPage(kLongest, 50, kHuge); }},
       {"LastPageBeyondPool", entries, {kLongest}, [](Spoil b) {
          b.SetPage(kLongest, 100, b.num_pages());
        }}});
  add(form != Form::kRagged && s.sequences[kFirst].prefix_len > 0,
      {{"SharedPageBeyondPool", entries, {0, 1, 2}, [](Spoil b) {
          for (const int sharer : {0, 1, 2}) b.SetPage(sharer, 0, b.num_pages());
        }}});
  add(s.indirect_rows,
      {{"RowNegative", "pages.rows", {kFirst}, [](Spoil b) { b.Set(b.table().rows, kFirst, -1); }},
       {"RowBeyondTable", "pages.rows", {kLongest}, [](Spoil b) {
          b.Set(b.table().rows, kLongest, b.table().num_rows);
        }}});
  add(form == Form::kCsr || form == Form::kRagged,
      {{"PageOffsetsDescend", "pages.offsets", All(),
        [](Spoil b) { b.Descend(b.table().offsets); }},
       {"PageOffsetNegative",
        "pages.offsets",
        {kFirst},
        [](Spoil b) { b.Set(b.table().offsets, 0, -3); }},
       {"PageOffsetBeyondPool", "pages.offsets", {kLast}, [](Spoil b) {
          b.Add(b.table().offsets, kSequences, kHuge);
        }}});
  return faults;
}

// The bad batch runs from a graph, so that none of its own calls can be the one to find the fault.
absl::Status CheckReportedLater(Harness& harness, const GuardedPlan& plan, Trial& trial,
                                const Fault& fault) {
  const Stream stream = harness.stream();
  const auto step = [&] { return plan.ScheduleAndAttend(trial.batch(), trial.args(), stream); };
  QUIRE_ASSIGN_OR_RETURN(const auto graph, harness.device().Capture(step, stream));
  QUIRE_RETURN_IF_ERROR(graph->Launch(stream));
  QUIRE_RETURN_IF_ERROR(harness.Synchronize());
  const absl::Status next = plan.plan->Schedule(trial.batch(), stream);
  QUIRE_RETURN_IF_ERROR(trial.Verify().status());
  return ExpectRefusal(next, fault.field);
}

absl::Status CheckFault(Harness& harness, Scenario scenario, const Fault& fault) {
  DeviceMemory memory(harness);
  Trial bad(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, bad, memory));
  fault.spoil(Spoiler(bad, memory));
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  const Stream stream = harness.stream();
  QUIRE_RETURN_IF_ERROR(
      ExpectRefusal(ValidateBatch(harness.device(), scenario.config, bad.limits(), bad.batch(),
                                  bad.args().cache.num_pages, stream),
                    fault.field));
  QUIRE_RETURN_IF_ERROR(bad.Explain(
      harness.on_host()
          ? ExpectRefusal(plan.ScheduleAndAttend(bad.batch(), bad.args(), stream), fault.field)
          : CheckReportedLater(harness, plan, bad, fault),
      plan.plan.get()));

  // The error comes once, and the plan is as good as before.
  for (Sequence& sequence : scenario.sequences) {
    if (sequence.refused) sequence.q_len = 1;
    sequence.refused = false;
  }
  Trial good(scenario, memory);
  absl::Status status = plan.ScheduleAndAttend(good.batch(), good.args(), stream);
  if (status.ok()) status = good.Verify().status();
  QUIRE_RETURN_IF_ERROR(good.Explain(status, plan.plan.get()));
  return plan.CheckGuard(memory);
}

std::vector<NamedScenario> Batches() {
  std::vector<Sequence> sharing = Uniform(1, {2060, 2049, 2200, 90});
  for (const int s : {0, 1, 2}) sharing[s].prefix_len = 2048;
  return {{"Decode", {Gqa(8, 2, 128), Uniform(1, {70, 17, 1024, 5})}},
          {"Draft", {Gqa(8, 1, 64, DType::kBFloat16), {{4, 70}, {3, 40}, {4, 256}, {2, 9}}}},
          {"Prefill", {Gqa(2, 1, 128), {{40, 50}, {1, 33}, {100, 192}, {20, 20}}}},
          {"Latent", {Latent(16), Uniform(1, {70, 17, 256, 5})}},
          {"WideLatent", {Latent(64), {{2, 20}, {1, 17}, {2, 128}, {1, 5}}}},
          {"SharedPrefix", {Gqa(4, 1, 128), sharing}}};
}

struct Table {
  const char* name;
  Form form;
  bool holds_slots = false;
  bool indirect_rows = false;
};

constexpr auto kTables = std::to_array<Table>({{"Table", Form::kTable},
                                               {"Slots", Form::kTable, true, true},
                                               {"Csr", Form::kCsr},
                                               {"Pointers", Form::kPointers, false, true},
                                               {"Ragged", Form::kRagged}});

Scenario WithTable(Scenario scenario, const Table& table) {
  scenario.config.table_form = table.form;
  scenario.holds_slots = table.holds_slots;
  scenario.indirect_rows = table.indirect_rows;
  return scenario;
}

void AddFault(CaseList& list, const NamedScenario& batch, const Table& table, const Fault& fault,
              bool append) {
  Scenario scenario = WithTable(batch.scenario, table);
  scenario.append = append;
  fault.prepare(scenario);
  for (const int s : fault.refused) scenario.sequences[s].refused = true;
  const bool is_smoke =
      table.form == Form::kTable && !table.holds_slots && absl::StrContains(fault.name, "Beyond");
  list.Add(absl::StrCat(is_smoke ? "Smoke" : "", "Bad", batch.name, table.name,
                        scenario.append ? "Append" : "", "_", fault.name),
           scenario, [fault](Harness& harness, Scenario given) {
             QUIRE_RETURN_IF_ERROR(CheckFault(harness, given, fault));
             given.one_call = true;
             return CheckFault(harness, given, fault);
           });
}

absl::Status CheckTooManySequences(Harness& harness, const Scenario& scenario) {
  DeviceMemory memory(harness);
  const Trial trial(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, trial, memory));
  Batch oversized = trial.batch();
  ++oversized.num_sequences;
  return ExpectRefusal(plan.plan->Schedule(oversized, harness.stream()), "max_sequences");
}

}  // namespace

// Appending takes turns, so that each fault meets each batch and each table with and without it.
void AddBadBatchCases(CaseList& list) {
  const std::vector<NamedScenario> batches = Batches();
  list.Add("MoreSequencesThanThePlanTakes", batches[0].scenario, CheckTooManySequences);
  for (size_t b = 0; b < batches.size(); ++b) {
    size_t turn = b;
    for (const Fault& fault : QueryFaults()) {
      AddFault(list, batches[b], kTables[turn % kTables.size()], fault, turn % 2 == 0);
      ++turn;
    }
    for (size_t t = 0; t < kTables.size(); ++t) {
      turn = b + t;
      for (const Fault& fault : TableFaults(WithTable(batches[b].scenario, kTables[t]))) {
        AddFault(list, batches[b], kTables[t], fault, turn++ % 2 == 0);
      }
    }
  }
}

}  // namespace quire::conformance
