// Reads Python objects: arrays without copying them, and the package's plain records.

#pragma once

#include <string_view>

#include "nanobind/nanobind.h"
#include "python/native/arguments.h"
#include "python/native/calls.h"
#include "quire.h"

namespace quire::python {

// The view is valid while `array` lives and is not resized.
Tensor ReadTensor(std::string_view name, nanobind::handle array);

// `stream` if it is not None, and otherwise the current stream of `array`'s framework at `place`.
void* ReadStream(nanobind::handle stream, nanobind::handle array, Place place);

// What a dictionary would hold, as two tuples of one length, which Python builds much sooner.
struct Columns {
  const nanobind::tuple& names;
  const nanobind::tuple& values;
};

// The arrays and numbers of one call, which must outlive this. Those that are None are left out.
struct PythonCall {
  PythonCall(const nanobind::dict& arrays, const nanobind::dict& numbers,
             nanobind::handle given_stream);
  // A call of a plan at `place`, which may have no array at all.
  PythonCall(const Columns& arrays, const Columns& numbers, nanobind::handle given_stream,
             Place place);

  Arguments arguments;
  void* stream = nullptr;
};

BackendChoice ReadBackend(nanobind::handle backend);  // From a quire.Backend.
quire_config ReadConfig(nanobind::handle config);     // From a quire.Config.
quire_limits ReadLimits(nanobind::handle limits);     // From a quire.Limits.

}  // namespace quire::python
