// A number of bytes that calls share.

#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "server/call.h"

namespace quire {

// It only counts: the memory is its callers' to allocate. Thread-safe. It outlives its leases.
class ByteBudget {
 public:
  // Gives its bytes back when it is destroyed or replaced.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept { *this = std::move(other); }
    Lease& operator=(Lease&& other) noexcept;
    ~Lease() { ShrinkTo(0); }

    size_t bytes() const { return bytes_; }
    // Gives back whatever it has beyond `bytes`.
    void ShrinkTo(size_t bytes);

   private:
    friend class ByteBudget;
    Lease(ByteBudget& budget, size_t bytes) : budget_(&budget), bytes_(bytes) {}

    ByteBudget* budget_ = nullptr;
    size_t bytes_ = 0;
  };

  explicit ByteBudget(size_t capacity) : capacity_(capacity), free_(capacity) {}

  // Waits, in order of arrival, while `call` is wanted. A need above the capacity takes all of it.
  absl::StatusOr<Lease> Take(size_t bytes, const Call& call);

  // Take, if that would not wait.
  std::optional<Lease> TryTake(size_t bytes);

 private:
  void WakeFirst();  // REQUIRES: mutex_ is held.

  const size_t capacity_;
  std::mutex mutex_;
  size_t free_;
  std::list<std::condition_variable> queue_;  // One for each waiting call.
};

}  // namespace quire
