#pragma once

#include "nanobind/nanobind.h"

namespace quire::python {

// Adds the class `Plan`, which quire.Plan wraps. It keeps its batch's arrays alive, and refuses
// threads that would otherwise get each other's rows.
void BindGuardedPlan(nanobind::module_& module);

}  // namespace quire::python
