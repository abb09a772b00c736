// From run-time head dims and type to the prefill kernel that was compiled for them.

#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/tiles.h"

namespace quire::cuda {

template <template <PrefillDims, Element> typename Instance, PrefillDims kDims>
Kernel SelectPrefill(Element type) {
  return type == Element::kHalf ? Instance<kDims, Element::kHalf>::kernel()
                                : Instance<kDims, Element::kBFloat16>::kernel();
}

// Returns Instance<dims, type>::kernel().
template <template <PrefillDims, Element> typename Instance>
Kernel SelectPrefill(PrefillDims dims, Element type) {
  if (dims == PrefillDims::k64) return SelectPrefill<Instance, PrefillDims::k64>(type);
  if (dims == PrefillDims::k128) return SelectPrefill<Instance, PrefillDims::k128>(type);
  if (dims == PrefillDims::k256) return SelectPrefill<Instance, PrefillDims::k256>(type);
  return SelectPrefill<Instance, PrefillDims::k192By128>(type);
}

}  // namespace quire::cuda
