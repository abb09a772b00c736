#include "python/native/guarded_plan.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "python/native/calls.h"
#include "python/native/from_python.h"
#include "python/native/interrupt.h"

namespace quire::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

// Expires with its thread. A thread's id would not do, as a later thread may be given it.
using Thread = std::weak_ptr<char>;

const std::shared_ptr<char>& ThisThread() {
  thread_local const auto token = std::make_shared<char>();
  return token;
}

bool IsThisThread(const Thread& thread) { return thread.lock() == ThisThread(); }

[[noreturn]] void RefuseSharing(const std::string& reason) {
  throw Error(QUIRE_FAILED_PRECONDITION, reason + "; give each thread a Plan of its own");
}

// Marks a plan as busy while it lives. The GIL guards the flag.
class Turn {
 public:
  explicit Turn(bool& busy) : busy_(&busy) {
    if (busy) RefuseSharing("the plan is in use by another thread");
    busy = true;
  }
  ~Turn() { *busy_ = false; }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

 private:
  bool* busy_;
};

class GuardedPlan {
 public:
  GuardedPlan(nb::handle backend, nb::handle config, nb::handle limits, nb::handle workspace,
              nb::handle stream)
      : plan_(Prepare(backend, config, limits, workspace, stream)) {}

  void Schedule(const PythonCall& call, const nb::tuple& arrays) {
    const Turn turn(busy_);
    if (!IsThisThread(scheduler_)) {
      overtaken_.push_back(scheduler_);
      std::erase_if(overtaken_,
                    [](const Thread& thread) { return thread.expired() || IsThisThread(thread); });
      scheduler_ = ThisThread();
    }
    stream_ = call.stream;
    plan_.Schedule(call.arguments, call.stream);
    batch_arrays_ = arrays;
  }

  void EnsureScheduled(const PythonCall& call, const nb::tuple& arrays) {
    if (!IsThisThread(scheduler_) || !plan_.IsScheduled(call.arguments)) Schedule(call, arrays);
  }

  template <void (Plan::*kLayer)(const Arguments&, void*)>
  void Run(const PythonCall& call, const nb::tuple& /*arrays*/) {
    const Turn turn(busy_);
    if (std::ranges::any_of(overtaken_, IsThisThread)) {
      RefuseSharing("another thread has scheduled the plan since this one did");
    }
    if (call.stream != stream_ && !scheduler_.expired() && !IsThisThread(scheduler_)) {
      RefuseSharing("the plan was scheduled by another thread, on another stream");
    }
    RunAt(plan_.place(), [&] { (plan_.*kLayer)(call.arguments, call.stream); });
  }

  void Validate(int64_t num_pages, nb::handle stream) {
    const Turn turn(busy_);
    plan_.Validate(num_pages, ReadStream(stream, nb::none(), plan_.place()));
  }

  const char* Describe() { return plan_.Describe(); }
  Place place() const { return plan_.place(); }

 private:
  static Plan Prepare(nb::handle backend, nb::handle config, nb::handle limits,
                      nb::handle workspace, nb::handle stream) {
    const Tensor memory = ReadTensor("workspace", workspace);
    return {GetBackend(ReadBackend(backend), memory.place), ReadConfig(config), ReadLimits(limits),
            memory, ReadStream(stream, workspace, memory.place)};
  }

  Plan plan_;
  nb::object batch_arrays_;  // The backend reads them again in every Attend.
  bool busy_ = false;
  // Where the batch was scheduled.
  Thread scheduler_;
  void* stream_ = nullptr;
  // Threads whose own batch another has replaced. One that never scheduled may be handed the plan.
  std::vector<Thread> overtaken_;
};

template <void (GuardedPlan::*kMethod)(const PythonCall&, const nb::tuple&)>
void BindCall(nb::class_<GuardedPlan>& type, const char* name) {
  type.def(
      name,
      [](GuardedPlan& plan, const nb::tuple& array_names, const nb::tuple& arrays,
         const nb::tuple& number_names, const nb::tuple& numbers, nb::handle stream) {
        const PythonCall call(Columns{array_names, arrays}, Columns{number_names, numbers}, stream,
                              plan.place());
        (plan.*kMethod)(call, arrays);
      },
      "array_names"_a, "arrays"_a, "number_names"_a, "numbers"_a, "stream"_a.none());
}

}  // namespace

void BindGuardedPlan(nb::module_& module) {
  nb::class_<GuardedPlan> type(module, "Plan", nb::is_weak_referenceable());
  type.def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, nb::handle>(), "backend"_a,
           "config"_a, "limits"_a, "workspace"_a, "stream"_a.none())
      .def("validate", &GuardedPlan::Validate, "num_pages"_a, "stream"_a.none())
      .def("describe", &GuardedPlan::Describe);
  BindCall<&GuardedPlan::Schedule>(type, "schedule");
  BindCall<&GuardedPlan::EnsureScheduled>(type, "ensure_scheduled");
  BindCall<&GuardedPlan::Run<&Plan::Attend>>(type, "attend");
  BindCall<&GuardedPlan::Run<&Plan::TopKeys>>(type, "top_keys");
}

}  // namespace quire::python
