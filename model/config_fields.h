// The fields of a config.json, read with tolerance for what hand editing does to one.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quire {

// Names and texts are lower-cased and trimmed, a nested name is joined with dots, numbers may be
// quoted, and comments are skipped. In a multimodal model's file, only `text_config` is seen.
//
// A getter gives nothing for a field that is absent or null. It also gives nothing for a value of
// the wrong kind, and status() then names the first such field.
class ConfigFields {
 public:
  static absl::StatusOr<ConfigFields> Parse(std::string_view text);

  // Sets `name` unless the file mentions it, even as null.
  void SetDefault(const std::string& name, std::string value);

  bool Has(std::string_view name) const;
  std::optional<std::string> Text(std::string_view name);
  std::optional<bool> Flag(std::string_view name);
  std::optional<double> Number(std::string_view name);
  std::optional<int32_t> Integer(std::string_view name, int32_t min, int32_t max);
  std::vector<std::string> List(std::string_view name);

  const absl::Status& status() const { return status_; }

 private:
  class Reader;

  struct Value {
    bool is_list = false;
    std::vector<std::string> items = {};  // None for null.

    friend bool operator==(const Value&, const Value&) = default;
  };

  std::nullopt_t Reject(std::string_view name, std::string_view found, std::string_view expected);

  std::map<std::string, Value, std::less<>> fields_;
  absl::Status status_;
};

}  // namespace quire
