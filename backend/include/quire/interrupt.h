// Lets a caller abandon a long call on the host, as on Ctrl-C or when its client has gone.

#pragma once

#include <functional>

namespace quire {

// While it lives, an Attend on the host that is called from this thread asks `is_wanted`, on this
// thread, every few milliseconds. Once the answer is true, the call soon returns Cancelled. Its
// outputs are then unspecified, its appended keys are whole, and the plan may be used again.
// Scopes nest, and only the innermost is asked.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> is_wanted);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  // For backends: what this thread's scope answers, or false without one.
  static bool IsWanted();

 private:
  std::function<bool()> is_wanted_;
  const InterruptScope* outer_;
};

}  // namespace quire
