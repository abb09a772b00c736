// Bad lengths, offsets and page ids. A host backend refuses the batch. Any other cannot see the
// values in time: it gives the sequences concerned NaN (or -1 from TopKeys), appends nothing for
// them, computes the rest, and returns the error from a later call.

#include <array>
#include <span>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/index_trial.h"
#include "backend/conformance/options.h"
#include "backend/conformance/trial.h"
#include "backend/kv_format.h"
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
  Spoiler(const BatchTrial& trial, int64_t num_pages, DeviceMemory& memory)
      : config_(trial.scenario().config), trial_(trial), num_pages_(num_pages), memory_(memory) {}

  const Batch& batch() const { return trial_.batch(); }
  const PageTable& table() const { return batch().pages; }
  int64_t num_pages() const { return num_pages_; }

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

  // Makes a bound fall by 1 at the query that lies `percent` of the way through the longest
  // sequence, but not at its first.
  void Decrease(IndexArray bounds, int percent) const {
    const int64_t q_len = trial_.scenario().sequences[kLongest].q_len;
    const int64_t token = Get(batch().q_offsets, kLongest) + 1 + ((q_len - 2) * percent / 100);
    Set(bounds, token - 1, Get(bounds, token) + 1);
  }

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
  const BatchTrial& trial_;
  int64_t num_pages_;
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

// Raising a bound leaves the pages that are needed within those that exist.
std::vector<Fault> RangeFaults() {
  const char* first = "key_ranges.first";
  const char* last = "key_ranges.last";
  return {{"FirstDecreasesEarly",
           first,
           {kLongest},
           [](Spoil b) { b.Decrease(b.batch().key_ranges.first, 0); }},
          {"FirstDecreasesLate",
           first,
           {kLongest},
           [](Spoil b) { b.Decrease(b.batch().key_ranges.first, 100); }},
          {"LastDecreasesMidway",
           last,
           {kLongest},
           [](Spoil b) { b.Decrease(b.batch().key_ranges.last, 50); }},
          {"LastDecreasesInInt64",
           last,
           {kLongest},
           [](Spoil b) { b.Decrease(b.batch().key_ranges.last, 33); },
           [](Scenario& s) { s.int64_indices = true; }}};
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
template <typename AnyTrial>
absl::Status CheckReportedLater(Harness& harness, const GuardedPlan& plan, AnyTrial& trial,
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

template <typename AnyTrial>
absl::Status CheckFault(Harness& harness, Scenario scenario, const Fault& fault) {
  DeviceMemory memory(harness);
  AnyTrial bad(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, bad, memory));
  fault.spoil(Spoiler(bad, bad.args().cache.num_pages, memory));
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
  AnyTrial good(scenario, memory);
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
              bool append, const std::string& prefix = "") {
  Scenario scenario = WithTable(batch.scenario, table);
  scenario.append = append && !IsIndex(scenario.config) && !scenario.config.selection.slots;
  fault.prepare(scenario);
  if (!prefix.empty() && !TryOption({"", [](Scenario& /*same*/) {}}, scenario)) return;
  for (const int s : fault.refused) scenario.sequences[s].refused = true;
  const bool is_smoke =
      table.form == Form::kTable && !table.holds_slots && absl::StrContains(fault.name, "Beyond");
  list.Add(absl::StrCat(prefix, is_smoke ? "Smoke" : "", "Bad", batch.name, table.name,
                        scenario.append ? "Append" : "", "_", fault.name),
           scenario, [fault](Harness& harness, Scenario given) {
             if (IsIndex(given.config)) return CheckFault<IndexTrial>(harness, given, fault);
             QUIRE_RETURN_IF_ERROR(CheckFault<Trial>(harness, given, fault));
             given.one_call = true;
             return CheckFault<Trial>(harness, given, fault);
           });
}

// Each kind of call meets each fault once, in batches that take turns.
void AddSparseFaults(CaseList& list, const std::string& prefix,
                     const std::vector<NamedScenario>& batches) {
  size_t turn = 0;
  const auto add = [&](const Table& table, const Fault& fault) {
    AddFault(list, batches[turn % batches.size()], table, fault, turn / batches.size() % 2 == 0,
             prefix);
    ++turn;
  };
  for (const Fault& fault : QueryFaults()) add(kTables[0], fault);
  for (const Table& table : kTables) {
    for (const Fault& fault : TableFaults(WithTable(batches[0].scenario, table))) add(table, fault);
  }
}

void AddSparseFaults(CaseList& list) {
  const std::vector<Sequence> decode = Uniform(1, {70, 17, 1024, 5});
  const std::vector<Sequence> draft = {{4, 70}, {3, 40}, {4, 256}, {2, 9}};
  const std::vector<Sequence> prefill = {{40, 50}, {1, 33}, {100, 192}, {20, 20}};
  const Ranges causal = {RangeRule::kCausal};
  const std::vector<NamedScenario> ranged = {
      {"Draft", {.config = Gqa(8, 2, 128), .sequences = draft, .ranges = causal}},
      {"Prefill", {.config = Gqa(2, 1, 128), .sequences = prefill, .ranges = causal}},
      {"Latent", {.config = Latent(16), .sequences = draft, .ranges = causal}}};
  AddSparseFaults(list, "KeyRanges", ranged);
  AddSparseFaults(list, "Selection",
                  {{"Decode", {Selecting(Latent(16), {70}), decode}},
                   {"Wide", {Selecting(Packed(64, CacheFormat::kLatent656), {70}), draft}},
                   {"Gqa", {Selecting(Gqa(8, 2, 64), {10, 4}), prefill}}});
  AddSparseFaults(list, "TopKeys",
                  {{"Decode", {Indexer(32, 64), decode}}, {"Prefill", {Indexer(16, 16), prefill}}});

  const NamedScenario slots = {"OfSlots",
                               {Selecting(Latent(16), {.max_entries = 70, .slots = true}), draft}};
  for (const Fault& fault : QueryFaults()) {
    if (absl::StartsWith(fault.name, "Query"))
      AddFault(list, slots, kTables[0], fault, false, "Selection");
  }
  bool append = false;
  for (const Fault& fault : RangeFaults()) {
    for (const NamedScenario& batch : ranged) {
      append = !append;
      AddFault(list, batch, kTables[0], fault, append, "KeyRanges");
    }
    AddFault(
        list,
        {"Ranges", {.config = Selecting(Latent(16), {70}), .sequences = draft, .ranges = causal}},
        kTables[0], fault, append, "Selection");
    AddFault(list, {"Ranges", {.config = Indexer(16, 16), .sequences = prefill, .ranges = causal}},
             kTables[0], fault, false, "TopKeys");
  }
}

// Faults of the whole batch, of one length and of one page may each be found by another kernel.
void AddFp8OutputFaults(CaseList& list) {
  for (NamedScenario batch : Batches()) {
    batch.scenario.output_scale = kOutputScale;
    std::vector<Fault> faults = TableFaults(batch.scenario);
    faults.push_back(QueryFaults().front());
    for (const Fault& fault : faults) AddFault(list, batch, kTables[0], fault, false, "Fp8Output");
  }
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
  AddSparseFaults(list);
  AddFp8OutputFaults(list);
}

}  // namespace quire::conformance
