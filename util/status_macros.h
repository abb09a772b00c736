// Early returns for absl::Status and absl::StatusOr.

#pragma once

#include <utility>

#include "absl/status/status.h"

#define QUIRE_RETURN_IF_ERROR(expression)                                 \
  do {                                                                    \
    if (::absl::Status quire_status = (expression); !quire_status.ok()) { \
      return quire_status;                                                \
    }                                                                     \
  } while (false)

#define QUIRE_JOIN_TOKENS(a, b) a##b
#define QUIRE_JOIN(a, b) QUIRE_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define QUIRE_ASSIGN_OR_RETURN(target, ...)                 \
  auto QUIRE_JOIN(quire_result_, __LINE__) = (__VA_ARGS__); \
  if (!QUIRE_JOIN(quire_result_, __LINE__).ok()) {          \
    return QUIRE_JOIN(quire_result_, __LINE__).status();    \
  }                                                         \
  target = *std::move(QUIRE_JOIN(quire_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
