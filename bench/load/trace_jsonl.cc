#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "bench/load/trace_format.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

using Json = nlohmann::json;

// One spelling for 12, 12.0 and "12".
std::string TextOf(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  if (value.is_number_float()) return absl::StrFormat("%.17g", value.get<double>());
  return value.is_number_unsigned() ? absl::StrCat(value.get<uint64_t>()) : value.dump();
}

absl::StatusOr<Json> ParseObject(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(" \t,") + 1);
  try {
    if (Json value = Json::parse(line); value.is_object()) return value;
  } catch (const Json::parse_error& error) {
    if (!line.starts_with('[')) {
      return InvalidArgument("the JSON is %s at column %d, in %s; each line is one whole object",
                             error.byte > line.size() ? "cut off" : "malformed", error.byte,
                             Quote(line.substr(std::max<size_t>(error.byte, 32) - 32)));
    }
  } catch (const Json::out_of_range&) {
    return InvalidArgument("a number is too large");
  }
  return InvalidArgument(
      "%s is not a JSON object; write one object a line, as `jq -c '.[]'` does with an array",
      Quote(line));
}

class JsonRows final : public RowSource {
 public:
  JsonRows(Lines& lines, const TraceOptions& options) : lines_(lines), options_(options) {}

  absl::StatusOr<const Row*> Next() override {
    if (std::exchange(started_, true) && !lines_.Next()) return nullptr;
    QUIRE_ASSIGN_OR_RETURN(const Json record, ParseObject(lines_.line()));
    row_ = {};
    std::vector<std::string> keys;
    for (auto member = record.begin(); member != record.end(); ++member) {
      keys.push_back(member.key());
      QUIRE_RETURN_IF_ERROR(Take(member.key(), *member));
    }
    const bool bailian = std::ranges::count(keys, "parentchatid", Letters) > 0;
    if (bailian) row_.block_tokens = kBailianBlockTokens;
    if (options_.columns[kTime].empty()) row_.usual_unit = bailian ? 1 : 1e-3;
    for (const Field field : {kTime, kInput, kOutput, kHashIds}) {
      if (row_.names[field].empty() && (field != kHashIds || !options_.columns[field].empty())) {
        return NoColumnFor(field, keys, options_);
      }
    }
    return &row_;
  }

 private:
  static constexpr int32_t kBailianBlockTokens = 16;

  absl::Status Take(const std::string& key, const Json& value) {
    const std::optional<FieldName> name = RecogniseField(key, options_);
    if (!name) return absl::OkStatus();
    if (!row_.names[name->field].empty()) return Ambiguous(row_.names[name->field], key);
    row_.names[name->field] = key;
    if (name->field == kHashIds) return TakeHashIds(value);
    if (name->field == kTime) row_.named_unit = name->seconds;
    row_.cells[name->field] = TextOf(value);
    return absl::OkStatus();
  }

  absl::Status TakeHashIds(const Json& ids) {
    if (!ids.is_array()) {
      return InvalidArgument("hash_ids is %s, but must be an array", Quote(TextOf(ids)));
    }
    for (const Json& id : ids) {
      if (!id.is_number() && !id.is_string()) {
        return InvalidArgument("hash_ids[%d] is %s, but must be a number or a string",
                               row_.hash_ids.size(), Quote(TextOf(id)));
      }
      row_.hash_ids.push_back(TextOf(id));
    }
    return absl::OkStatus();
  }

  Lines& lines_;
  const TraceOptions& options_;
  bool started_ = false;
  Row row_;
};

}  // namespace

bool LooksLikeJson(std::string_view line) {
  return line.find_first_of("{}") != std::string_view::npos || line == "[";
}

std::unique_ptr<RowSource> OpenJsonLines(Lines& lines, const TraceOptions& options) {
  return std::make_unique<JsonRows>(lines, options);
}

}  // namespace quire::load
