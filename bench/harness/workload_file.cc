// The JSON form of a Workload.

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backend/kv_format.h"
#include "bench/harness/workload.h"
#include "quire/dtype.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

using nlohmann::json;

constexpr size_t kMaxCases = 4096;
constexpr int32_t kMaxBatch = 1 << 17;
constexpr size_t kMaxPrefixLevels = 8;
constexpr int64_t kMaxSequencesInFile = 1 << 22;

bool IsInt32(const json& value) {
  if (!value.is_number()) return false;
  const double number = value.get<double>();
  return std::abs(number) <= std::numeric_limits<int32_t>::max() && number == std::floor(number);
}

// Reads an object's fields by name. After an error every read returns its type's default, so that
// the caller checks once, in Finish.
class FieldReader {
 public:
  explicit FieldReader(const json& object) : object_(object) {}

  int32_t Integer(const char* field, std::optional<int32_t> fallback = {}) {
    const json* value = Find(field, !fallback, IsInt32, "a whole number");
    return value ? value->get<int32_t>() : fallback.value_or(0);
  }

  float NonNegative(const char* field) {
    const auto accepts = [](const json& v) { return v.is_number() && v >= 0 && v < 1e30; };
    const json* value = Find(field, false, accepts, "a number of 0 or more");
    return value ? value->get<float>() : 0;
  }

  bool Boolean(const char* field, bool fallback) {
    const auto accepts = [](const json& v) { return v.is_boolean(); };
    const json* value = Find(field, false, accepts, "true or false");
    return value ? value->get<bool>() : fallback;
  }

  std::string Text(const char* field, const std::optional<std::string>& fallback = {}) {
    const auto accepts = [](const json& v) {
      return v.is_string() && !v.get<std::string>().empty();
    };
    const json* value = Find(field, !fallback, accepts, "text");
    return value ? value->get<std::string>() : fallback.value_or("");
  }

  // One of `choices` in any case, of which the first is the default.
  std::string Choice(const char* field, const std::vector<std::string>& choices) {
    std::string choice = absl::AsciiStrToLower(absl::StripAsciiWhitespace(Text(field, choices[0])));
    if (std::ranges::count(choices, choice) == 0) {
      Fail(absl::StrFormat("%s is \"%s\"; use one of %s", field, choice,
                           absl::StrJoin(choices, ", ")));
    }
    return choice;
  }

  DType Type(const char* field, DType fallback) {
    const std::string name = Text(field, "");
    if (name.empty()) return fallback;
    const absl::StatusOr<DType> type = ParseDType(name);
    if (!type.ok()) Fail(absl::StrCat(field, ": ", type.status().message()));
    return type.value_or(fallback);
  }

  // A list of `count` whole numbers, or one that stands for all.
  std::vector<int32_t> Integers(const char* field, size_t count,
                                std::optional<int32_t> fallback = {}) {
    const auto accepts = [&](const json& v) {
      return IsInt32(v) ||
             (v.is_array() && v.size() == count && std::all_of(v.begin(), v.end(), IsInt32));
    };
    const json* value =
        Find(field, !fallback, accepts, absl::StrCat("a whole number or a list of ", count));
    if (value && value->is_array()) return value->get<std::vector<int32_t>>();
    return std::vector<int32_t>(count, value ? value->get<int32_t>() : fallback.value_or(0));
  }

  // A list of at most `most` objects, each of which `read` is given a reader for.
  template <typename Read>
  void Objects(const char* field, size_t most, Read read) {
    const auto accepts = [&](const json& v) {
      return v.is_array() && v.size() <= most &&
             std::all_of(v.begin(), v.end(), [](const json& each) { return each.is_object(); });
    };
    const json* list =
        Find(field, false, accepts, absl::StrCat("a list of up to ", most, " objects"));
    if (list == nullptr) return;
    for (const json& object : *list) {
      FieldReader fields(object);
      read(fields);
      if (const absl::Status status = fields.Finish(); !status.ok()) {
        Fail(absl::StrCat("in ", field, ", ", status.message()));
      }
    }
  }

  void Fail(const std::string& message) {
    status_.Update(absl::InvalidArgumentError(Printable(message)));
  }

  // A misspelt option would otherwise be measured as if it were absent.
  absl::Status Finish() const {
    for (const auto& [field, value] : object_.items()) {
      if (known_.contains(field)) continue;
      return absl::InvalidArgumentError(absl::StrFormat("unknown field \"%s\"; the fields are %s",
                                                        Printable(field),
                                                        absl::StrJoin(known_, ", ")));
    }
    return status_;
  }

 private:
  template <typename Accepts>
  const json* Find(const char* field, bool required, Accepts accepts, const std::string& expected) {
    known_.insert(field);
    const auto found = object_.find(field);
    if (found == object_.end() || found->is_null()) {
      if (required) Fail(absl::StrCat(field, " is missing; it must be ", expected));
      return nullptr;
    }
    if (accepts(*found)) return &*found;
    const std::string shown = found->is_structured()
                                  ? absl::StrCat("an ", found->type_name(), " of ", found->size())
                                  : found->dump();
    Fail(absl::StrFormat("%s is %.60s; it must be %s", field, shown, expected));
    return nullptr;
  }

  const json& object_;
  std::set<std::string> known_;
  absl::Status status_;
};

CacheFormat ReadFormat(FieldReader& fields) {
  std::vector<std::string> names = {CacheFormatName(CacheFormat::kPlain)};
  for (const PackedFormat& row : kPackedFormatTable) names.emplace_back(row.name);
  const std::string name = fields.Choice("kv_format", names);
  for (const PackedFormat& row : kPackedFormatTable) {
    if (name == row.name) return row.format;
  }
  return CacheFormat::kPlain;
}

AttentionConfig ReadConfig(FieldReader& fields) {
  AttentionConfig config;
  config.query_heads = fields.Integer("heads_q");
  config.kv_heads = fields.Integer("heads_kv", config.query_heads);
  config.key_dim = fields.Integer("dim_qk");
  config.value_dim = fields.Integer("dim_v", config.key_dim);
  config.query_type = fields.Type("dtype", config.query_type);
  config.kv_format = ReadFormat(fields);
  const bool plain = config.kv_format == CacheFormat::kPlain;
  config.kv_type = fields.Type("kv_dtype", plain ? config.query_type : DType::kFloat8E4M3);
  config.selection = {.max_entries = fields.Integer("max_entries", 0),
                      .span = fields.Integer("span", 1)};
  config.page_size = fields.Integer("page", config.page_size);
  config.causal = fields.Boolean("causal", true);
  config.batch_invariant = fields.Boolean("batch_invariant", false);
  const std::vector<int32_t> window = fields.Integers("window", 2, -1);
  config.window = {.left = window[0], .right = window[1]};

  const std::string layout = fields.Choice("layout", {"paged", "latent", "ragged"});
  config.latent = layout == "latent";
  if (fields.Choice("table", {"table", "pointers"}) == "pointers") {
    if (layout == "ragged") fields.Fail("table is \"pointers\", but a ragged layout has no pages");
    config.table_form = PageTableForm::kPointers;
  }
  if (layout == "ragged") config.table_form = PageTableForm::kRagged;
  return config;
}

std::vector<PrefixLevel> ReadPrefixLevels(FieldReader& fields) {
  std::vector<PrefixLevel> levels;
  fields.Objects("prefix_levels", kMaxPrefixLevels, [&](FieldReader& level) {
    levels.push_back(
        {level.Integer("tokens"), level.Integer("groups", 1), level.Integer("but", 0)});
  });
  const int32_t shared_by_all = fields.Integer("shared_prefix", 0);
  if (shared_by_all == 0) return levels;
  if (!levels.empty()) fields.Fail("shared_prefix and prefix_levels are both given; keep one");
  return {{.tokens = shared_by_all}};
}

absl::Status ReadCase(const json& object, Workload& workload) {
  if (!object.is_object()) return absl::InvalidArgumentError("it must be an object, {...}");
  FieldReader fields(object);
  workload.name = fields.Text("name");
  workload.suite = fields.Text("suite", "custom");
  workload.baseline = fields.Text("baseline", "");
  workload.config = ReadConfig(fields);
  int32_t batch = fields.Integer("batch", 1);
  if (batch < 1 || batch > kMaxBatch) {
    fields.Fail(absl::StrFormat("batch is %d; it must be from 1 to %d", batch, kMaxBatch));
    batch = 1;
  }
  workload.q_lens = fields.Integers("q_len", batch);
  workload.kv_lens = fields.Integers("kv_len", batch);
  workload.prefix_levels = ReadPrefixLevels(fields);
  workload.soft_cap = fields.NonNegative("soft_cap");
  workload.sinks = fields.Boolean("sinks", false);
  workload.append = fields.Boolean("append", false);
  workload.key_ranges = fields.Boolean("key_ranges", false);
  workload.one_call = fields.Boolean("one_call", false);
  QUIRE_RETURN_IF_ERROR(fields.Finish());
  return ValidateWorkload(workload);
}

}  // namespace

absl::StatusOr<std::vector<Workload>> ParseWorkloads(std::string_view text) {
  json cases;
  try {
    cases = json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const json::exception& error) {
    const std::string_view what = error.what();  // "[the library's code] the reason"
    return absl::InvalidArgumentError(Printable(what.substr(what.find(' ') + 1, 300)));
  }
  if (!cases.is_array() || cases.empty() || cases.size() > kMaxCases) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the file must be a list of 1 to %d cases, [{...}, ...]", kMaxCases));
  }
  std::vector<Workload> workloads;
  std::set<std::string> names;
  int64_t sequences = 0;
  for (const json& object : cases) {
    Workload& workload = workloads.emplace_back();
    absl::Status status = ReadCase(object, workload);
    if (!names.insert(workload.name).second) {
      status.Update(absl::InvalidArgumentError("an earlier case has the same name"));
    }
    sequences += std::ssize(workload.q_lens);
    if (sequences > kMaxSequencesInFile) {
      status.Update(absl::InvalidArgumentError(absl::StrFormat(
          "the cases so far have over %d sequences; split the file", kMaxSequencesInFile)));
    }
    if (!status.ok()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "case %d (\"%s\"): %s", workloads.size(), Printable(workload.name), status.message()));
    }
  }
  return workloads;
}

}  // namespace quire
