// Checks a sample of a case's output rows against float64.

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "bench/harness/result.h"
#include "bench/harness/staged_case.h"
#include "quire/device.h"

namespace quire {

class RowCheck {
 public:
  static constexpr int kRows = 64;
  static constexpr int kIndexRows = 8;  // An indexer's row is a token's list, and takes all heads.

  // Picks the rows, the first and the last among them.
  explicit RowCheck(const StagedCase& staged);

  // Waits for `stream` and judges the output as that of the last copy of the cache. It uses every
  // core, and judges a row again only if it has changed.
  absl::Status Compare(Device& device, Stream stream);

  // The worst of all comparisons so far.
  Verdict verdict() const;

 private:
  struct Row {
    int sequence = 0;
    int query = 0;
    int head = 0;
    std::vector<std::byte> judged;  // The output that `verdict` covers last.
    Verdict verdict;
  };

  void Judge(Row& row, std::span<const std::byte> output) const;
  Verdict JudgeAttention(const Row& row, std::span<const std::byte> output) const;
  Verdict JudgeTopKeys(const Row& row, std::span<const std::byte> output) const;

  const StagedCase& staged_;
  std::vector<Row> rows_;
};

}  // namespace quire
