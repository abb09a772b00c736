// The instances for a latent cache.

#include "kernels/cuda/stream/kernel.cuh"

namespace quire::cuda {

Kernel LatentStreamEntry(const Shape& shape, const Tile& tile) {
  return StreamEntry<512, true>(shape, tile);
}

}  // namespace quire::cuda
