// Bearer tokens and their tenants.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quire {

struct Credential {
  std::string tenant;
  std::string token;
};

// Reads lines of `TENANT TOKEN`, or `TOKEN` for a tenant of its own. `#` starts a comment. There is
// at least one, and no token is given twice. A line that may mean something else is refused: a
// token of plain words, a name that looks like a token, or a repeated label such as Bearer. Errors
// name the line and never quote it.
absl::StatusOr<std::vector<Credential>> ParseTokens(const std::string& text);

// ParseTokens of a file. Errors name it.
absl::StatusOr<std::vector<Credential>> ReadTokenFile(const std::string& path);

// The tenant whose token an `authorization` header bears. The time taken does not depend on how
// much of a token was right.
std::optional<std::string> FindTenant(const std::vector<Credential>& credentials,
                                      std::string_view authorization);

}  // namespace quire
