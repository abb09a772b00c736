#pragma once

#include <gtest/gtest.h>

#include <string>

#include "absl/status/status.h"
#include "absl/strings/match.h"

namespace quire {

// For EXPECT_TRUE: whether `status` has that code and its message contains `words`.
inline testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                      const std::string& words) {
  if (status.code() == code && absl::StrContains(status.message(), words)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "wanted " << code << " with \"" << words << "\", got " << status;
}

inline testing::AssertionResult Invalid(const absl::Status& status, const std::string& words) {
  return Fails(status, absl::StatusCode::kInvalidArgument, words);
}

}  // namespace quire
