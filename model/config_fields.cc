#include "model/config_fields.h"

#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "util/errors.h"
#include "util/printable.h"

namespace quire {
namespace {

constexpr size_t kMaxFields = 250'000;
constexpr size_t kMaxNameBytes = 256;

std::vector<std::string> Split(std::string_view text, char separator) {
  return absl::StrSplit(std::string(text), separator, absl::SkipEmpty());
}

std::string Normalize(std::string text) {
  absl::StripAsciiWhitespace(&text);
  absl::AsciiStrToLower(&text);
  return text;
}

std::string NormalizeName(std::string_view name) {
  std::vector<std::string> parts = Split(name, '.');
  for (std::string& part : parts) {
    // Transformers pads a layer's number, as in "per_layer_config.05".
    uint32_t number = 0;
    part = absl::SimpleAtoi(part, &number) ? absl::StrCat(number) : Normalize(part);
  }
  return absl::StrJoin(parts, ".");
}

}  // namespace

void ConfigFields::Add(std::string_view name, std::optional<std::string_view> value) {
  if (!status_.ok() || name.size() > kMaxNameBytes) return;  // No name that is read is so long.
  if (fields_.size() == kMaxFields) {
    return Complain(
        InvalidArgument("it has more than %d values, too many for a config.json", kMaxFields));
  }
  Field added;
  if (value) added.value = Normalize(std::string(*value));
  const auto& [known_name, known] = *fields_.try_emplace(NormalizeName(name), added).first;
  // Label maps can have keys that differ only in case, and nothing reads those.
  if (known.value != added.value && known_name.find("label") == std::string::npos) {
    Complain(InvalidArgument("%s is given twice with different values; remove one of them",
                             Printable(known_name)));
  }
}

void ConfigFields::AddDefaults(std::string_view defaults) {
  ConfigFields missing;
  for (const std::string& entry : Split(defaults, ' ')) {
    const std::string name = entry.substr(0, entry.find('='));
    // An object that is given replaces the default one whole.
    const size_t dot = name.find('.');
    if (dot == std::string::npos ? Mentions(name) : Has(name.substr(0, dot))) continue;
    const std::string value = entry.substr(name.size() + 1);
    if (value.find(',') == std::string::npos) {
      missing.Add(name, value);
      continue;
    }
    int index = 0;
    for (const std::string& item : Split(value, ',')) {
      missing.Add(absl::StrCat(name, ".", index++), item);
    }
  }
  fields_.merge(missing.fields_);
}

void ConfigFields::Remove(std::string_view name) { fields_.erase(std::string(name)); }

ConfigFields ConfigFields::Inside(std::string_view name) const {
  const std::string prefix = std::string(name) + ".";
  ConfigFields inner;
  for (const auto& [whole, field] : fields_) {
    if (whole.starts_with(prefix)) inner.fields_[whole.substr(prefix.size())] = field;
  }
  return inner;
}

bool ConfigFields::HasParts(std::string_view name) const {
  const std::string prefix = std::string(name) + ".";
  const auto part = fields_.lower_bound(prefix);
  return part != fields_.end() && part->first.starts_with(prefix);
}

bool ConfigFields::Has(std::string_view name) const {
  const auto field = fields_.find(name);
  return (field != fields_.end() && field->second.value) || HasParts(name);
}

bool ConfigFields::Mentions(std::string_view name) const {
  return fields_.contains(name) || HasParts(name);
}

std::optional<std::string> ConfigFields::Text(std::string_view name) {
  if (HasParts(name)) return Reject(name, "[...]", "a single value");
  const auto field = fields_.find(name);
  if (field == fields_.end()) return std::nullopt;
  field->second.read = true;
  return field->second.value;
}

std::optional<bool> ConfigFields::Flag(std::string_view name) {
  const std::optional<std::string> text = Text(name);
  if (!text) return std::nullopt;
  bool value = false;
  if (!absl::SimpleAtob(*text, &value)) return Reject(name, *text, "true or false");
  return value;
}

std::optional<double> ConfigFields::Number(std::string_view name) {
  const std::optional<std::string> text = Text(name);
  if (!text) return std::nullopt;
  double value = 0;
  if (!absl::SimpleAtod(*text, &value) || !(value >= 0 && value <= 1e30)) {
    return Reject(name, *text, "a number that is not negative, with a point for decimals");
  }
  return value;
}

std::optional<int32_t> ConfigFields::Integer(std::string_view name, int32_t min, int32_t max) {
  const std::optional<std::string> text = Text(name);
  if (!text) return std::nullopt;
  // "4.000" may be four or four thousand.
  const size_t point = text->find('.');
  const bool ambiguous = point != std::string::npos && text->size() - point == 4;
  double value = 0;
  if (ambiguous || !absl::SimpleAtod(*text, &value) || value != std::floor(value) || value < min ||
      value > max) {
    return Reject(name, *text,
                  absl::StrFormat("a whole number from %d to %d, without separators", min, max));
  }
  return static_cast<int32_t>(value);
}

std::vector<std::string> ConfigFields::Items(std::string_view name) {
  const auto item = [&](size_t index) { return absl::StrCat(std::string(name), ".", index); };
  std::vector<std::string> items;
  while (Mentions(item(items.size()))) items.push_back(item(items.size()));
  if (items.empty() && Has(name)) Reject(name, HasParts(name) ? "{...}" : *Text(name), "a list");
  return items;
}

std::optional<std::string> ConfigFields::FirstUnread(std::string_view prefix) const {
  for (const auto& [name, field] : fields_) {
    if (name.starts_with(prefix) && field.value && !field.read) return name;
  }
  return std::nullopt;
}

std::nullopt_t ConfigFields::Reject(std::string_view name, std::string_view found,
                                    std::string_view expected) {
  Complain(InvalidArgument("%s is %s, but must be %s", std::string(name), Quote(found),
                           std::string(expected)));
  return std::nullopt;
}

}  // namespace quire
