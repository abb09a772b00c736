// The shared memory of the Hopper sparse kernel, through which its warpgroups pass their work.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/sparse/fp8_rows.cuh"
#include "kernels/cuda/sparse/params.h"
#include "kernels/cuda/sparse/spec.h"
#include "kernels/cuda/wide/gather.cuh"

namespace quire::cuda::sm90_sparse {

inline constexpr int kRows = kSm90SparseTile.rows;
inline constexpr int kKeys = kSm90SparseTile.keys;
inline constexpr int kStages = kSm90SparseTile.stages;
inline constexpr int kWarps = kWarpgroupSize / kWarpSize;
inline constexpr int kPanelStride = kKeys * kPanelBytes;
inline constexpr int kRotaryPanel = kSparseValueDim / kPanelDims;
inline constexpr int kPanels = kRotaryPanel + 1;
// A stage is filled, scored and freed in two parts, which shortens its round trip. The front is
// also as much of the queries as the scorer keeps in registers.
inline constexpr int kFrontPanels = 4;

enum Part : uint8_t { kFront, kBack };

// Any but keys ends the piece before.
enum class Content : int32_t { kKeys, kQueries, kNothing };

// Comes and goes with a stage's front.
struct Note {
  // From the scorer: what to multiply the output by, and at the end of a piece where it goes.
  float factors[kRows];
  char* destinations[kRows];
  // From the loader.
  alignas(8) uint16_t hidden[kWarps];  // A bit for each row that has no key.
  Content content;
};

struct Shared {
  char stages[kStages][kPanels * kPanelStride];
  char back_queries[(kPanels - kFrontPanels) * kPanelStride];
  // The next tile of an FP8 cache waits here, while both stages are busy.
  char landing[(kPackedRounds + 1) * kPanelStride];
  uint4 scales[kKeys];
  Content landing_content;
  float landing_scale;  // Of a plain cache.
  Handoff landed[2];
  Note notes[kStages];
  Handoff handoffs[kStages][2];
  Barrier scored[kStages];
};
static_assert(sizeof(Shared) <= kSm90SparseTile.shared_bytes);

// Whether every turn passes through the landing, for the weighers to widen. Rows that are not
// aligned to 16 bytes are left to the loader.
QUIRE_DEVICE bool UsesLanding(const AttendParams& params, const SparseParams& sparse) {
  return BytesOf(params.shape.kv_type) == 1 && !sparse.lists[0].cache.half_aligned &&
         !sparse.lists[1].cache.half_aligned;
}

// A warpgroup's place in the ring.
class Turn {
 public:
  QUIRE_DEVICE explicit Turn(Shared& shared, uint32_t number = 0)
      : shared_(shared), number_(number) {}

  QUIRE_DEVICE int number() const { return number_; }
  QUIRE_DEVICE int use() const { return number_ / kStages; }
  QUIRE_DEVICE Note& note() const { return shared_.notes[stage()]; }
  QUIRE_DEVICE Handoff& handoff(int part) const { return shared_.handoffs[stage()][part]; }
  QUIRE_DEVICE Barrier& scored() const { return shared_.scored[stage()]; }
  QUIRE_DEVICE uint32_t Panel(int panel) const {
    return SharedAddress(shared_.stages[stage()]) + (panel * kPanelStride);
  }
  QUIRE_DEVICE Content content() const {
    return static_cast<Content>(Uniform(static_cast<int>(note().content)));
  }

  QUIRE_DEVICE void Advance() { ++number_; }

 private:
  QUIRE_DEVICE int stage() const { return number_ % kStages; }

  Shared& shared_;
  uint32_t number_;
};

}  // namespace quire::cuda::sm90_sparse
