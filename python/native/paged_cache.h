#pragma once

#include "nanobind/nanobind.h"

namespace quire::python {

// Adds the class `Cache`, which quire.PagedKvCache wraps.
void BindPagedCache(nanobind::module_& module);

}  // namespace quire::python
