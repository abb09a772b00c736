// Reads a config.json. It is apart from the rest of model/ so that libquire.so needs no library for
// JSON or for encodings.

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "model/model_config.h"
#include "model/model_shape.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr size_t kMaxConfigBytes = 4 << 20;
constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxKeyBytes = 256;

// Reads events, not a tree, because a tree would hide a field that is given twice.
class FieldCollector final : public nlohmann::json::json_sax_t {
 public:
  explicit FieldCollector(ConfigFields& fields) : fields_(fields) {}

  bool null() override { return Value(std::nullopt); }
  bool boolean(bool value) override { return Value(value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return Value(absl::StrCat(value)); }
  bool number_unsigned(number_unsigned_t value) override { return Value(absl::StrCat(value)); }
  bool number_float(number_float_t /*value*/, const string_t& text) override { return Value(text); }
  bool string(string_t& value) override { return Value(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool key(string_t& name) override {
    open_.back().key = name.substr(0, kMaxKeyBytes);
    return true;
  }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return open_.empty() ? NotAnObject() : Open(); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view what = error.what();  // "[json.exception...] parse error at line 3..."
    return Fail(Printable(what.substr(what.find(']') + 2, 300)));
  }

 private:
  struct Container {
    std::string prefix;
    std::optional<std::string> key = {};  // Of the next value. A list has none.
    size_t size = 0;
  };

  std::string NextName() {
    Container& parent = open_.back();
    return parent.prefix + parent.key.value_or(absl::StrCat(parent.size++));
  }

  bool Value(std::optional<std::string_view> value) {
    if (open_.empty()) return NotAnObject();
    fields_.Add(NextName(), value);
    return fields_.status().ok();
  }

  bool Open() {
    open_.push_back({.prefix = open_.empty() ? "" : NextName() + "."});
    return open_.size() <= kMaxDepth || Fail("it is nested too deeply for a config.json");
  }

  bool Close() {
    if (open_.back().size == 0) fields_.Add(open_.back().prefix, std::nullopt);
    open_.pop_back();
    return true;
  }

  bool NotAnObject() {
    return Fail("a config.json holds one object, {...}, and this file does not");
  }

  bool Fail(const std::string& message) {
    fields_.Complain(absl::InvalidArgumentError(message));
    return false;
  }

  ConfigFields& fields_;
  std::vector<Container> open_;
};

}  // namespace

absl::StatusOr<ModelShape> ParseModelConfig(std::string_view text, const std::string& name,
                                            const ModelOptions& options) {
  ConfigFields fields;
  FieldCollector collector(fields);
  // Python writes this word where JSON has none, as in Mamba layers' time_step_limit. The number
  // is as long, so that an error's column stays right.
  const std::string json = absl::StrReplaceAll(std::string(text), {{"Infinity", "1.00e308"}});
  nlohmann::json::sax_parse(json, &collector, nlohmann::json::input_format_t::json,
                            /*strict=*/true, /*ignore_comments=*/true);
  // A path may hold any bytes, but the name goes into protobuf and JSON strings.
  return ReadModel(std::move(fields), DecodeText(name).value_or(""), options);
}

absl::StatusOr<ModelShape> LoadModel(const std::string& model, const ModelOptions& options) {
  if (std::optional<ConfigFields> preset = FindPreset(model)) {
    return ReadModel(*std::move(preset), absl::AsciiStrToLower(model), options);
  }
  std::error_code error;
  std::filesystem::path path = model;
  if (!std::filesystem::exists(path, error) && !error) {
    return absl::NotFoundError(
        absl::StrFormat("the model \"%s\" is neither a file nor built in; give a config.json or "
                        "one of %s",
                        Printable(model), absl::StrJoin(ModelPresets(), ", ")));
  }
  if (std::filesystem::is_directory(path, error)) path /= "config.json";
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  return ParseModelConfig(text, model, options);
}

}  // namespace quire
