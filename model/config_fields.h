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

namespace quire {

// A nested field's name is joined with dots, and a list's items are numbered from 0, as in
// "text_config.layer_types.3". Names and texts are lower-cased and trimmed, and numbers may be
// quoted.
//
// A getter gives nothing for a field that is absent or null, and also for a wrong value. status()
// keeps the first complaint, so that a reader can go on and look once at the end.
class ConfigFields {
 public:
  // `value` is nothing for null, and for an empty list or object.
  void Add(std::string_view name, std::optional<std::string_view> value);
  // Adds those of `defaults` that no field mentions. They are written "name=value list=a,b".
  void AddDefaults(std::string_view defaults);
  void Remove(std::string_view name);
  // The fields inside the object `name`.
  ConfigFields Inside(std::string_view name) const;

  bool Has(std::string_view name) const;
  bool Mentions(std::string_view name) const;  // Even as null.

  std::optional<std::string> Text(std::string_view name);
  std::optional<bool> Flag(std::string_view name);
  std::optional<double> Number(std::string_view name);
  std::optional<int32_t> Integer(std::string_view name, int32_t min, int32_t max);
  // The names of a list's items.
  std::vector<std::string> Items(std::string_view name);

  // A field whose name starts with `prefix`, and whose value no getter has asked for.
  std::optional<std::string> FirstUnread(std::string_view prefix) const;

  void Complain(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }

 private:
  struct Field {
    std::optional<std::string> value;
    bool read = false;
  };

  bool HasParts(std::string_view name) const;
  std::nullopt_t Reject(std::string_view name, std::string_view found, std::string_view expected);

  std::map<std::string, Field, std::less<>> fields_;
  absl::Status status_;
};

}  // namespace quire
