#pragma once

#include "nanobind/nanobind.h"

namespace quire::python {

// Adds `read_model` and `model_types`, which quire.Model calls.
void BindModel(nanobind::module_& module);

}  // namespace quire::python
