// quire._native. Its Python face is quire/_native.pyi.

#include <exception>
#include <optional>
#include <string>

#include "nanobind/nanobind.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/string.h"
#include "python/native/calls.h"
#include "python/native/from_python.h"
#include "python/native/paged_cache.h"
#include "python/native/xla.h"
#include "quire.h"

namespace quire::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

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

void ConstructPlan(Plan* self, nb::handle backend, nb::handle config, nb::handle limits,
                   nb::handle workspace, nb::handle stream) {
  const Tensor memory = ReadTensor("workspace", workspace);
  new (self) Plan(GetBackend(ReadBackend(backend), memory.place), ReadConfig(config),
                  ReadLimits(limits), memory, ReadStream(stream, workspace, memory.place));
}

template <void (Plan::*kMethod)(const Arguments&, void*)>
void CallPlan(Plan& plan, const nb::tuple& array_names, const nb::tuple& arrays,
              const nb::tuple& number_names, const nb::tuple& numbers, nb::handle stream) {
  const PythonCall call(Columns{array_names, arrays}, Columns{number_names, numbers}, stream);
  const ReleaseGilOnHost release(call.arguments.place());
  (plan.*kMethod)(call.arguments, call.stream);
}

void BindPlan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan", nb::is_weak_referenceable())
      .def("__init__", ConstructPlan, "backend"_a, "config"_a, "limits"_a, "workspace"_a,
           "stream"_a.none())
      .def("schedule", CallPlan<&Plan::Schedule>, "array_names"_a, "arrays"_a, "number_names"_a,
           "numbers"_a, "stream"_a.none())
      .def("attend", CallPlan<&Plan::Attend>, "array_names"_a, "arrays"_a, "number_names"_a,
           "numbers"_a, "stream"_a.none())
      .def(
          "validate",
          [](Plan& plan, int64_t num_pages, nb::handle stream) {
            plan.Validate(num_pages, ReadStream(stream, nb::none(), plan.place()));
          },
          "num_pages"_a, "stream"_a.none())
      .def("describe", &Plan::Describe);
}

void BindAttention(nb::module_& module) {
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
        const ReleaseGilOnHost release(plan.place());
        attention.Run(plan);
      });
}

void BindFunctions(nb::module_& module) {
  module.def("run", [](const std::string& function, nb::handle backend, const nb::dict& arrays,
                       const nb::dict& numbers) {
    const PythonCall call(arrays, numbers, nb::none());
    const BackendChoice choice = ReadBackend(backend);
    const ReleaseGilOnHost release(call.arguments.place());
    RunUnplanned(function, choice, call.arguments, call.stream);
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
  quire::python::BindPlan(module);
  quire::python::BindAttention(module);
  quire::python::BindFunctions(module);
  quire::python::BindPagedCache(module);
}
