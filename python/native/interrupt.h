// Lets other Python threads run, and Ctrl-C arrive, while the CPU computes.

#pragma once

#include <functional>

#include "python/native/arguments.h"

namespace quire::python {

// Runs `work` without the GIL, which the caller holds. If a signal handler raises meanwhile, as
// that of Ctrl-C does, an attention that `work` has called stops early, and this throws that
// exception. Otherwise it throws what `work` throws.
void RunInterruptibly(const std::function<void()>& work);

// The same on the host. A launch on a GPU is too short to gain, and keeps the GIL.
template <typename Work>
void RunAt(Place place, const Work& work) {
  if (place.is_cuda()) {
    work();
  } else {
    RunInterruptibly(work);
  }
}

}  // namespace quire::python
