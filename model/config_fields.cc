#include "model/config_fields.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr std::string_view kTextModel = "text_config.";
constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxNameBytes = 256;

std::string Normalize(std::string text) {
  absl::StripAsciiWhitespace(&text);
  absl::AsciiStrToLower(&text);
  return text;
}

}  // namespace

// Reads events, not a tree, because a tree would hide a field that is given twice.
class ConfigFields::Reader final : public nlohmann::json::json_sax_t {
 public:
  explicit Reader(ConfigFields& config) : config_(config) {}

  bool null() override { return Scalar({}); }
  bool boolean(bool value) override { return Scalar({.items = {value ? "true" : "false"}}); }
  bool number_integer(number_integer_t value) override { return Item(std::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return Item(std::to_string(value)); }
  bool number_float(number_float_t /*value*/, const string_t& text) override { return Item(text); }
  bool string(string_t& value) override { return Item(Normalize(std::move(value))); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool key(string_t& name) override {
    if (list_depth_ == 0) path_.back() = Normalize(name.substr(0, kMaxNameBytes));
    return true;
  }

  bool start_object(size_t /*size*/) override {
    if (list_depth_ > 0) return true;
    path_.emplace_back();
    return path_.size() <= kMaxDepth || Fail("its objects are nested too deeply for a config.json");
  }

  bool end_object() override {
    if (list_depth_ == 0) path_.pop_back();
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (list_depth_++ == 0) list_ = {.is_list = true};
    return true;
  }

  bool end_array() override { return --list_depth_ > 0 || Store(std::move(list_)); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view what = error.what();  // "[json.exception...] parse error at line 3..."
    return Fail(Printable(what.substr(what.find(']') + 2, 300)));
  }

 private:
  bool Item(std::string text) { return Scalar({.items = {std::move(text)}}); }

  bool Scalar(Value value) {
    if (list_depth_ == 0) return Store(std::move(value));
    list_.items.push_back(value.items.empty() ? "null" : std::move(value.items.front()));
    return true;
  }

  bool Store(Value value) {
    if (path_.empty()) return Fail("a config.json holds one object, {...}, and this file does not");
    std::string name = path_.front();
    for (size_t i = 1; i < path_.size(); ++i) name.append(".").append(path_[i]);
    const auto [field, added] = config_.fields_.try_emplace(name, value);
    // Label maps can have keys that differ only in case, and nothing reads those.
    if (added || field->second == value || name.find("label") != std::string::npos) return true;
    return Fail(absl::StrFormat("%s is given twice with different values; remove one of them",
                                Printable(name)));
  }

  bool Fail(const std::string& message) {
    config_.status_ = absl::InvalidArgumentError(message);
    return false;
  }

  ConfigFields& config_;
  std::vector<std::string> path_;
  size_t list_depth_ = 0;
  Value list_;
};

absl::StatusOr<ConfigFields> ConfigFields::Parse(std::string_view text) {
  ConfigFields whole;
  Reader reader(whole);
  nlohmann::json::sax_parse(text, &reader, nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
  if (!whole.status_.ok()) return whole.status_;

  ConfigFields text_model;
  for (const auto& [name, value] : whole.fields_) {
    if (name.starts_with(kTextModel)) text_model.fields_[name.substr(kTextModel.size())] = value;
  }
  if (text_model.fields_.empty()) return whole;
  if (const std::optional<std::string> type = whole.Text("model_type")) {
    text_model.SetDefault("model_type", *type);
  }
  return text_model;
}

void ConfigFields::SetDefault(const std::string& name, std::string value) {
  fields_.try_emplace(name, Value{.items = {std::move(value)}});
}

bool ConfigFields::Has(std::string_view name) const {
  const auto field = fields_.find(name);
  return field != fields_.end() && !field->second.items.empty();
}

std::optional<std::string> ConfigFields::Text(std::string_view name) {
  if (!Has(name)) return std::nullopt;
  const Value& value = fields_.find(name)->second;
  if (value.is_list) return Reject(name, "[...]", "a single value");
  return value.items.front();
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

std::vector<std::string> ConfigFields::List(std::string_view name) {
  if (!Has(name)) return {};
  const Value& value = fields_.find(name)->second;
  if (value.is_list) return value.items;
  Reject(name, value.items.front(), "a list");
  return {};
}

std::nullopt_t ConfigFields::Reject(std::string_view name, std::string_view found,
                                    std::string_view expected) {
  status_.Update(absl::InvalidArgumentError(
      absl::StrFormat("%s is \"%s\", but must be %s", std::string(name),
                      Printable(found.substr(0, 80)), std::string(expected))));
  return std::nullopt;
}

}  // namespace quire
