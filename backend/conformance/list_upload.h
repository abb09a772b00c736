// A selection's arguments on the device.

#pragma once

#include "backend/conformance/harness.h"
#include "backend/conformance/paging.h"
#include "backend/conformance/pool.h"
#include "backend/conformance/row_tensor.h"

namespace quire::conformance {

// `paging` and `pool` turn positions into slots, if the selection takes those.
Selection UploadLists(const Scenario& scenario, const TokenRows& tokens, const Paging& paging,
                      const Pool& pool, DeviceMemory& memory);

// The second cache, which is that of scenario.Extra(), and its lists.
ExtraKeys UploadExtraKeys(const Scenario& scenario, const TokenRows& tokens, DeviceMemory& memory);

}  // namespace quire::conformance
