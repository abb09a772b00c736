// What the benchmarks of the cache and the service print, and docs/results.md shows as a table.

#pragma once

#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quire {

struct ResultTable {
  std::string title;
  std::string device;
  std::string command;
  std::string method;  // In Markdown.
  std::vector<std::string> columns;
  nlohmann::ordered_json rows;  // A list, of lists of texts and numbers.
};

// Prints `table` as JSON, or its failure to standard error. Returns the program's exit status.
inline int PrintTable(std::string_view program, const absl::StatusOr<ResultTable>& table) {
  if (!table.ok()) {
    std::cerr << program << ": " << table.status().message() << "\n";
    return 1;
  }
  const nlohmann::ordered_json json = {{"schema", "quire.table/1"}, {"title", table->title},
                                       {"device", table->device},   {"command", table->command},
                                       {"method", table->method},   {"columns", table->columns},
                                       {"rows", table->rows}};
  std::cout << json.dump(2) << "\n";
  return 0;
}

}  // namespace quire
