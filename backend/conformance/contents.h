// The numbers in a scenario's tensors, as functions of their place.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/conformance/scenario.h"
#include "backend/kv_format.h"

namespace quire::conformance {

// Keys and values are runs at hashed offsets in one small bank of numbers. A cache of a million
// tokens is then filled by copying, and judged without being stored twice.
class Contents {
 public:
  struct Bank {
    std::vector<float> numbers;
    std::vector<std::byte> stored;  // The same in the cache's type, which holds them exactly.
  };

  struct Row {
    std::span<const float> numbers;
    std::span<const std::byte> stored;  // In a packed format, as a page of one token.
  };

  // `scenario` must outlive this.
  explicit Contents(const Scenario& scenario);

  Row Key(int sequence, int position, int kv_head) const;
  Row Value(int sequence, int position, int kv_head) const;
  // Rounded to the query type.
  std::vector<float> Query(int sequence, int token, int head) const;

  float scale() const { return scale_; }
  float KeyScale(int kv_head) const;
  float ValueScale(int kv_head) const;
  float Sink(int head) const;
  float Slope(int sequence, int head) const;
  // Every other sequence has a true tree, and the rest have arbitrary bits.
  uint64_t TreeWord(int sequence, int token) const;

 private:
  int Identity(int sequence) const { return scenario_->Identity(sequence); }
  Row RowAt(int sequence, int position, int kv_head, bool value) const;
  // RowAt, or the row that the scenario puts in its place.
  Row StoredAt(int sequence, int position, int kv_head, bool value) const;
  Row Slice(const Bank& bank, size_t offset, bool value) const;
  float Fp8Scale(int kv_head, bool value) const;
  int NeedlePosition(int sequence, int token, int kv_head, uint64_t choice) const;

  const Scenario* scenario_;
  KvFormat format_;
  std::shared_ptr<const Bank> bank_;
  std::shared_ptr<const Bank> value_bank_;
  Bank zeros_;
  Bank nans_;
  float scale_;
};

}  // namespace quire::conformance
