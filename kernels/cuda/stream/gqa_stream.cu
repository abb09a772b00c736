// The instances for GQA. The latent ones compile beside them.

#include "kernels/cuda/stream/kernel.cuh"

namespace quire::cuda {

Kernel GqaStreamEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<64, 128, 256>(
      tile.value_dim, [&]<int kDim>() { return StreamEntry<kDim, false>(shape, tile); });
}

}  // namespace quire::cuda
