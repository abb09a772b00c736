#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "bench/load/trace_format.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

using Json = nlohmann::json;

constexpr std::array<const char*, kFieldCount> kMooncakeNames = {"timestamp", "input_length",
                                                                 "output_length", "hash_ids"};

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

class RecordReader {
 public:
  absl::StatusOr<Request> Read(std::string_view line) {
    QUIRE_ASSIGN_OR_RETURN(const Json record, ParseObject(line));
    std::array<const Json*, kFieldCount> values = {};
    double unit = 1e-3;
    for (auto member = record.begin(); member != record.end(); ++member) {
      const std::optional<FieldName> name = RecogniseField(member.key());
      if (!name) continue;
      if (std::exchange(values[name->field], &*member) != nullptr) {
        return InvalidArgument("two keys mean %s; remove one", kMooncakeNames[name->field]);
      }
      if (name->seconds > 0) unit = name->seconds;
    }
    for (const Field field : {kTime, kInput, kOutput}) {
      if (values[field] == nullptr) return InvalidArgument("%s is missing", kMooncakeNames[field]);
    }
    const auto count = [&](Field field) {
      return ParseTokenCount(kMooncakeNames[field], TextOf(*values[field]), false);
    };
    Request request;
    QUIRE_ASSIGN_OR_RETURN(request.arrival,
                           ParseTimeNumber(kMooncakeNames[kTime], TextOf(*values[kTime]), unit));
    QUIRE_ASSIGN_OR_RETURN(request.input_tokens, count(kInput));
    QUIRE_ASSIGN_OR_RETURN(request.output_tokens, count(kOutput));
    if (values[kHashIds] != nullptr) QUIRE_RETURN_IF_ERROR(ReadBlocks(*values[kHashIds], request));
    return request;
  }

 private:
  absl::Status ReadBlocks(const Json& ids, Request& request) {
    if (!ids.is_array()) {
      return InvalidArgument("hash_ids is %s, but must be an array", Quote(TextOf(ids)));
    }
    // A last block that is not full may have no id.
    const size_t least = request.input_tokens / kBlockTokens;
    const size_t most = (request.input_tokens + kBlockTokens - 1) / kBlockTokens;
    if (!ids.empty() && ids.size() != least && ids.size() != most) {
      return InvalidArgument(
          "hash_ids has %d ids, but input_length %d needs %d, one for each %d tokens", ids.size(),
          request.input_tokens, most, kBlockTokens);
    }
    for (const Json& id : ids) {
      if (!id.is_number() && !id.is_string()) {
        return InvalidArgument("hash_ids[%d] is %s, but must be a number or a string",
                               request.blocks.size(), Quote(TextOf(id)));
      }
      const TokenId unused = BlockToken(tokens_.size());
      request.blocks.push_back(tokens_.try_emplace(TextOf(id), unused).first->second);
    }
    request.shared_tokens =
        std::min(request.input_tokens, static_cast<int32_t>(ids.size()) * kBlockTokens);
    return absl::OkStatus();
  }

  absl::flat_hash_map<std::string, TokenId> tokens_;  // By hash id.
};

}  // namespace

bool LooksLikeJson(std::string_view line) {
  return line.find_first_of("{}") != std::string_view::npos || line == "[";
}

absl::StatusOr<std::vector<Request>> ParseJsonLines(Lines& lines) {
  RecordReader reader;
  std::vector<Request> requests;
  do {
    absl::StatusOr<Request> request = reader.Read(lines.line());
    if (!request.ok()) return lines.Blame(request.status());
    requests.push_back(*std::move(request));
  } while (lines.Next());
  return requests;
}

}  // namespace quire::load
