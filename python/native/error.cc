#include "python/native/error.h"

#include <initializer_list>
#include <utility>

namespace quire::python {

Error InPythonTerms(quire_status status, const quire_error& error, const CacheNames& cache) {
  // The first match wins. A leading "^" is the start of the message, for fields that are also
  // words.
  const std::initializer_list<std::pair<std::string_view, std::string_view>> names = {
      {"^query.", "q."},
      {"^query ", "q "},
      {"^output", "out"},
      {"query_rope", "q_rope"},
      {"query_type", "dtype"},
      {"kv_type", "kv_dtype"},
      {"^entries", "out"},
      {"TopKeys", "top_keys"},
      {"key_ranges.first", "key_ranges[0]"},
      {"key_ranges.last", "key_ranges[1]"},
      {"extra.selection.", "extra."},
      {"extra.cache.keys", kExtraCacheNames.keys},
      {"extra.cache.values", kExtraCacheNames.values},
      {"extra.cache.key_scales", kExtraCacheNames.key_scales},
      {"extra.cache.value_scales", kExtraCacheNames.value_scales},
      {"cache.keys", cache.keys},
      {"cache.values", cache.values},
      {"cache.key_scales", "k_scale"},
      {"cache.value_scales", "v_scale"},
      {"cache.num_pages", "len(k)"},
      {"append.keys", "new_k"},
      {"append.values", "new_v"},
      {"append.key_rope", "new_k_rope"},
      {"source.keys", "k"},
      {"source.values", "v"},
      {"source.key_rope", "k_rope"},
      {"first.output", "out_a"},
      {"first.lse", "lse_a"},
      {"second.output", "out_b"},
      {"second.lse", "lse_b"},
      {"pages.entries", "page_table"},
      {"pages.num_entries", "len(page_table)"},
      {"pages.num_rows", "len(page_table)"},
      {"pages.width", "a row of page_table"},
      {"pages.offsets", "kv_offsets"},
      {"pages.rows", "table_rows"},
      {"pages.holds_slots", "table_holds_slots"},
      {"shard.total_lens", "total_lens"},
  };
  const std::string marked = std::string("^") + error.message;
  std::string message;
  for (std::string_view rest = marked; !rest.empty();) {
    std::pair<std::string_view, std::string_view> match = {rest.substr(0, 1), rest.substr(0, 1)};
    for (const auto& name : names) {
      if (!rest.starts_with(name.first)) continue;
      match = name;
      break;
    }
    message += match.second;
    rest.remove_prefix(match.first.size());
  }
  return {status, message.starts_with('^') ? message.substr(1) : message};
}

}  // namespace quire::python
