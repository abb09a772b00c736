// quire._native. Its Python face is quire/_native.pyi.

#include <exception>
#include <optional>
#include <string>

#include "nanobind/nanobind.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "python/native/calls.h"
#include "python/native/from_python.h"
#include "python/native/guarded_plan.h"
#include "python/native/interrupt.h"
#include "python/native/model.h"
#include "python/native/paged_cache.h"
#include "python/native/xla.h"
#include "quire.h"

namespace quire::python {
namespace {

namespace nb = nanobind;

PyObject* ExceptionType(quire_status status) {
  switch (status) {
    case QUIRE_INVALID_ARGUMENT:
      return PyExc_ValueError;
    case QUIRE_NOT_FOUND:
      return PyExc_LookupError;
    case QUIRE_RESOURCE_EXHAUSTED:
      return PyExc_MemoryError;
    case QUIRE_UNIMPLEMENTED:
      return PyExc_NotImplementedError;
    default:
      return PyExc_RuntimeError;
  }
}

void TranslateError(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetString(ExceptionType(error.status()), error.what());
  }
}

std::optional<std::string> WhyUnsupported(const std::string& backend, nb::handle config) {
  const quire_config converted = ReadConfig(config);
  quire_error error;
  const quire_status status = quire_supports(backend.c_str(), &converted, &error);
  if (status == QUIRE_OK) return std::nullopt;
  if (status == QUIRE_NOT_FOUND) throw InPythonTerms(status, error);
  return InPythonTerms(status, error).what();
}

void BindAttention(nb::module_& module) {
  const nb::class_<Plan> prepared(module, "Prepared");
  nb::class_<Attention>(module, "Attention")
      .def(
          "__init__",
          [](Attention* self, nb::handle backend, const nb::dict& arrays, const nb::dict& numbers) {
            const PythonCall call(arrays, numbers, nb::none());
            new (self) Attention(ReadBackend(backend), call.arguments, call.stream);
          })
      .def("plan_key",
           [](const Attention& attention) {
             const std::string key = attention.PlanKey();
             return nb::bytes(key.data(), key.size());
           })
      .def("workspace_bytes", &Attention::workspace_bytes)
      .def("prepare",
           [](const Attention& attention, nb::handle workspace) {
             return attention.Prepare(ReadTensor("workspace", workspace));
           })
      .def("run", [](const Attention& attention, Plan& plan) {
        RunAt(plan.place(), [&] { attention.Run(plan); });
      });
}

void BindFunctions(nb::module_& module) {
  module.def("run", [](const std::string& function, nb::handle backend, const nb::dict& arrays,
                       const nb::dict& numbers) {
    const PythonCall call(arrays, numbers, nb::none());
    const BackendChoice choice = ReadBackend(backend);
    RunAt(call.arguments.place(),
          [&] { RunUnplanned(function, choice, call.arguments, call.stream); });
  });
  module.def("workspace_bytes",
             [](nb::handle backend, int device, nb::handle config, nb::handle limits) {
               return WorkspaceBytes(GetBackend(ReadBackend(backend), Place{device}),
                                     ReadConfig(config), ReadLimits(limits));
             });
  module.def("why_unsupported", WhyUnsupported);
  module.def("call_count", CountAttendCalls);
  module.def("version", quire_version);
  module.def("xla_handler", [](bool cuda) { return nb::capsule(XlaHandler(cuda)); });
}

}  // namespace
}  // namespace quire::python

// NOLINTNEXTLINE: the macro's expansion is nanobind's.
NB_MODULE(_native, module) {
  // Plans kept by an engine's globals are not leaks.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(quire::python::TranslateError);
  quire::python::BindGuardedPlan(module);
  quire::python::BindAttention(module);
  quire::python::BindFunctions(module);
  quire::python::BindModel(module);
  quire::python::BindPagedCache(module);
}
