// The one exception that the extension throws. module.cc and xla.cc translate it.

#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "quire.h"

namespace quire::python {

class Error : public std::runtime_error {
 public:
  Error(quire_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  quire_status status() const { return status_; }

 private:
  quire_status status_;
};

// Throws an Error for a bad argument, whose message is `parts` in a row.
template <typename... Parts>
[[noreturn, gnu::cold]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(QUIRE_INVALID_ARGUMENT, message.str());
}

// What a Python function calls the two halves of the cache, and what it stores in them.
struct CacheNames {
  std::string_view keys = "k";
  std::string_view values = "v";
  std::string_view new_keys = "new_k";
  std::string_view new_values = "new_v";
  std::string_view key_scales = "k_scale";
  std::string_view value_scales = "v_scale";
};

inline constexpr CacheNames kWriteKvCacheNames = {
    .keys = "k_cache", .values = "v_cache", .new_keys = "k", .new_values = "v"};
inline constexpr CacheNames kIndexCacheNames = {.keys = "index_cache"};
inline constexpr CacheNames kExtraCacheNames = {.keys = "extra.k",
                                                .values = "extra.v",
                                                .key_scales = "extra.k_scale",
                                                .value_scales = "extra.v_scale"};

// The library's failure, with each field that it names replaced by the Python argument.
Error InPythonTerms(quire_status status, const quire_error& error, const CacheNames& cache = {});

// Calls a function of quire.h, adding its last argument, and throws if it fails.
template <typename Function, typename... Values>
void CheckWithNames(const CacheNames& cache, Function function, Values... values) {
  quire_error error;
  if (const quire_status status = function(values..., &error); status != QUIRE_OK) {
    throw InPythonTerms(status, error, cache);
  }
}

template <typename Function, typename... Values>
void Check(Function function, Values... values) {
  CheckWithNames({}, function, values...);
}

}  // namespace quire::python
