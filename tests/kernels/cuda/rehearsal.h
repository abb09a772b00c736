// Follows a plan as the kernels would, with ranges of keys in place of numbers.

#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "kernels/cuda/common/query_rows.h"
#include "tests/kernels/cuda/host_plan.h"

namespace quire {

class Rehearsal {
 public:
  explicit Rehearsal(const PlannedStep& step);

  void ExpectEveryKeyOnce();

  // The runs of keys from which a token's first row was added up, in the order of adding.
  std::vector<int32_t> EdgesOf(int32_t token) const;

 private:
  // What one row has attended to.
  struct Result {
    int64_t row = cuda::kNone;  // token * heads + head.
    std::vector<cuda::KeyRange> ranges;
  };

  int64_t IndexOf(const cuda::QueryRow& row) const;
  void Attend(const cuda::Piece& piece, int32_t kv_head, int32_t number, Result& result) const;
  void Store(const cuda::Piece& piece, int32_t offset, Result result);
  void Merge(std::span<const cuda::PartList> lists, int32_t offset, const cuda::QueryRow& row);
  // The same piece of each block of a cluster, or just one.
  void RunNarrow(const std::vector<cuda::NarrowPiece>& shares);
  void RunWide(const cuda::WidePiece& piece);

  const PlannedStep& step_;
  HostPlan plan_;
  const cuda::AttendParams& params_;
  std::map<int64_t, Result> partials_;
  std::vector<Result> outputs_;
  std::map<int32_t, int32_t> arrivals_;
};

}  // namespace quire
