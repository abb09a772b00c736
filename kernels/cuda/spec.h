// How an attention kernel says what it takes and how it runs. Each family's folder has a spec.h
// that fills this in, and catalog.h lists them. None of these headers needs a CUDA Toolkit.

#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/cuda/arch.h"
#include "kernels/cuda/params.h"

// A build without CUDA still answers what the kernels take, but has none to link.
#ifdef QUIRE_NO_CUDA
#define QUIRE_ENTRY(function) nullptr
#else
#define QUIRE_ENTRY(function) function
#endif

namespace quire::cuda {

using Kernel = const void*;

enum class Role : uint8_t {
  kNarrow,  // Takes AttendParams. Each block has a fixed span of pieces; see narrow/span.cuh.
  kWide,    // Takes AttendParams and TensorMaps. Blocks take pieces from wide/queue.cuh.
  // Takes AttendParams and SparseParams, for a selection or a packed cache; see sparse/pieces.h.
  kSparse,
  kIndexer,  // Takes AttendParams and IndexerParams.
};

struct Types {
  Element query;
  Element kv;

  friend bool operator==(const Types&, const Types&) = default;
};

inline constexpr auto kSixteenBitQueries = std::to_array<Types>({
    {Element::kHalf, Element::kHalf},
    {Element::kHalf, Element::kFp8},
    {Element::kBFloat16, Element::kBFloat16},
    {Element::kBFloat16, Element::kFp8},
});

struct DimRange {
  int least;
  int most;

  constexpr bool Contains(int dim) const { return dim >= least && dim <= most; }
};

// For each size of team, a narrow step's time over that of reading its bytes.
using StepCosts = std::array<float, kTeamSizes>;

// Who adds up the parts of a narrow piece that no cluster holds.
enum class Merging : uint8_t {
  kByTasks,   // The call's last kernel, from the plan's merge tasks.
  kByLast,    // The last of their blocks to finish.
  kTogether,  // The same, or if they are large all their blocks. A cluster is one span.
};

// Code beyond a kernel's first 64 KiB starts out in no cache; see docs/kernels/tuning.md. So a
// kernel may have an instance for each of these, which leaves out what only the others need.
enum class Calls : uint8_t {
  kAny,
  kPlain,   // Planned, and without options or segments.
  kDirect,  // The same without a planner.
};

// How a kernel runs one shape on one card.
struct Tile {
  int key_dim = 0;  // As compiled. A shape's own dims are filled up with zeros.
  int value_dim = 0;
  int rows = 0;
  int keys = 0;
  int threads = 0;
  int stages = 1;
  int shared_bytes = 0;  // May exceed the card's, which then cannot run the kernel.
  int most_blocks = 1;   // That an SM has registers for.
  Calls calls = Calls::kAny;

  // Narrow kernels.
  int warp_rows = 0;
  int best_rows = 0;         // With more, a kernel that has wgmma is quicker.
  int best_rows_of_few = 0;  // The same in a plan for few sequences.
  int readers = 1;  // How many tiles a block reads side by side, of one KV head or several.
  Merging merging = Merging::kByTasks;
  int uncut_steps = 0;          // That take as long as a merge between blocks does.
  int plain_rows = kUnbounded;  // The most that the instance for plain calls takes.
  StepCosts step_costs = {};

  // Wide kernels.
  bool runs_direct = false;  // It can do without a planner.

  // Sparse kernels.
  bool is_persistent = false;  // A block takes many pieces, and loads one under another.
};

struct KernelSpec {
  const char* name;
  Role role;
  ArchFeatures needs = 0;

  bool latent = false;
  DimRange key_dims;
  DimRange value_dims;
  std::span<const Types> types;

  Tile (*tile)(const Shape&, const Gpu&);
  Kernel (*entry)(const Shape&, const Tile&);

  constexpr bool TakesDims(const Shape& shape) const {
    return shape.latent == latent && key_dims.Contains(shape.key_dim) &&
           value_dims.Contains(shape.value_dim);
  }
  constexpr bool Takes(const Shape& shape) const {
    bool takes_types = false;
    for (const Types& pair : types) takes_types |= pair == Types{shape.query_type, shape.kv_type};
    return takes_types && TakesDims(shape);
  }
};

}  // namespace quire::cuda
