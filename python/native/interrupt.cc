#include "python/native/interrupt.h"

#include <chrono>
#include <cstdint>
#include <exception>

#include "nanobind/nanobind.h"
#include "python/native/error.h"
#include "quire.h"

namespace quire::python {
namespace {

namespace nb = nanobind;
using Clock = std::chrono::steady_clock;

// A look for signals takes the GIL, which a busy thread gives up only after 5 ms.
constexpr std::chrono::milliseconds kSignalPeriod{100};

struct Task {
  const std::function<void()>* work;
  Clock::time_point next_look = Clock::now() + kSignalPeriod;
  std::exception_ptr failure;  // The first of a signal handler's exception and the work's.
};

quire_status Run(void* context, quire_error* /*error*/) {
  Task& task = *static_cast<Task*>(context);
  try {
    const nb::gil_scoped_release release;
    (*task.work)();
  } catch (...) {
    if (!task.failure) task.failure = std::current_exception();
  }
  return QUIRE_OK;
}

int32_t ShouldStop(void* context) {
  Task& task = *static_cast<Task*>(context);
  if (!task.failure && Clock::now() >= task.next_look) {
    const nb::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) task.failure = std::make_exception_ptr(nb::python_error());
    task.next_look = Clock::now() + kSignalPeriod;
  }
  return task.failure ? 1 : 0;
}

}  // namespace

void RunInterruptibly(const std::function<void()>& work) {
  Task task = {.work = &work};
  Check(quire_run_interruptibly, Run, ShouldStop, &task);
  if (task.failure) std::rethrow_exception(task.failure);
}

}  // namespace quire::python
