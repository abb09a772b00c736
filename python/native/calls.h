// The operations of quire.h on Arguments. Nothing here touches Python, so that XLA can call it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "python/native/arguments.h"
#include "quire.h"

namespace quire::python {

struct BackendChoice {
  std::string name;  // "auto" is the backend of the arrays' device.
  int32_t threads = 0;
  int32_t kv_splits = 0;

  friend auto operator<=>(const BackendChoice&, const BackendChoice&) = default;
};

// Creates a backend at its first use and keeps it for the life of the process. Thread-safe. Choices
// that mean the same share one, so that any later call on a GPU reports a bad batch there.
quire_backend* GetBackend(const BackendChoice& choice, Place place);

// Attention calls that all those backends have accepted.
uint64_t CountAttendCalls();

size_t WorkspaceBytes(const quire_backend* backend, const quire_config& config,
                      const quire_limits& limits);

class Plan {
 public:
  Plan(quire_backend* backend, const quire_config& config, const quire_limits& limits,
       const Tensor& workspace, void* stream);

  void Schedule(const Arguments& arguments, void* stream);
  // Whether the scheduled batch is this one: the same numbers, and arrays at the same addresses.
  bool IsScheduled(const Arguments& arguments) const;
  void Attend(const Arguments& arguments, void* stream);
  void TopKeys(const Arguments& arguments, void* stream);
  void Validate(int64_t num_pages, void* stream);
  const char* Describe() { return quire_plan_describe(plan_.get()); }
  Place place() const { return place_; }

 private:
  friend class Attention;

  const quire_batch& scheduled() const;

  quire_config config_;
  Place place_;
  std::unique_ptr<quire_plan, decltype(&quire_plan_destroy)> plan_{nullptr, quire_plan_destroy};
  std::optional<quire_batch> batch_;
};

// A one-off attention or, if there is an index_cache, top_keys, checked and translated. It borrows
// the memory of the arguments' arrays.
class Attention {
 public:
  Attention(const BackendChoice& choice, const Arguments& arguments, void* stream);

  // Calls with equal keys can run on one plan.
  std::string PlanKey() const;
  size_t workspace_bytes() const { return WorkspaceBytes(backend_, config_, limits_); }
  Plan Prepare(const Tensor& workspace) const {
    return {backend_, config_, limits_, workspace, stream_};
  }
  void Run(Plan& plan) const;

 private:
  quire_backend* backend_;
  void* stream_;
  quire_config config_;
  quire_kv kv_;
  quire_batch batch_;
  quire_limits limits_;
  quire_attend_args args_ = {};
  std::optional<quire_top_keys_args> top_keys_;  // In place of args_.
  bool validate_;
};

// Runs "write_kv", "copy_pages" or "merge", which need no plan.
void RunUnplanned(std::string_view function, const BackendChoice& choice,
                  const Arguments& arguments, void* stream);

}  // namespace quire::python
