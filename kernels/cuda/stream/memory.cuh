// What an instance of the kernel is compiled for, and where things are in its shared memory.

#pragma once

#include <cstdint>

#include "kernels/cuda/narrow/arrivals.cuh"
#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/stream/spec.h"

namespace quire::cuda {

template <Element kKv, int kColumns, bool kLatent, Calls kCalls>
struct StreamConfig {
  static constexpr Element kKvType = kKv;
  static constexpr bool kFp8 = kKv == Element::kFp8;
  static constexpr Element kType = kFp8 ? Element::kHalf : kKv;  // Of the products.
  static constexpr bool kIsLatent = kLatent;
  static constexpr bool kTakesOptions = kCalls == Calls::kAny;
  static constexpr StreamLayout kLayout = {kColumns, kLatent, kFp8};
  static constexpr int kKeyDim = kLayout.key_dim();
  static constexpr int kValueDim = kColumns;
  static constexpr int kReaders = kLayout.readers();
  static constexpr int kStages = kLayout.stages();
  static constexpr int kStageBytes = kLayout.stage_bytes();
  static constexpr int kQueryBytes = kLayout.query_bytes();
  static constexpr int kReaderBytes = kLayout.reader_bytes();
  static constexpr int kThreads = kLayout.tile().threads;
  static constexpr int kConsumerWarps = 4 * kReaders;
  static constexpr int kLoadersPerReader = kStreamLoaderWarps / kReaders;
  // Within a stage. The weights replace keys that are not values too.
  static constexpr int kValuesOffset = kLatent ? 0 : kLayout.Panels(kKeyDim) * kStreamPanelBytes;
  static constexpr int kWeightsOffset = kLatent ? kStageBytes - kStreamPanelBytes : 0;
  // A piece of no more rows has a body of its own, except in the instance that takes options.
  static constexpr int kFewRows = kLatent ? 16 : 8;

  static QUIRE_DEVICE bool HasFewRows(const Piece& piece) {
    return !kTakesOptions && Uniform(piece.rows) <= kFewRows;
  }
  static QUIRE_DEVICE bool IsDirect(const AttendParams& params) {
    return kCalls == Calls::kAny ? bool{params.direct} : kCalls == Calls::kDirect;
  }
};

// Named barriers. The last is followed by the second reader's.
enum StreamBarrier : uint8_t { kConsumersMeet = 1, kReaderMeets };

template <typename Config>
struct StreamControl {
  struct Reader {
    float4 by_warp[kStreamRows];   // Each warp's largest score in a row, and in the end its sum.
    RowTotal totals[kStreamRows];  // Of the output that is staged.
    Handoff stages[Config::kStages];
    Barrier queries_are_free[2];
  };

  Span spans[Config::kThreads / kWarpSize];  // What each warp has left.
  Reader readers[Config::kReaders];
  WorkCounts counts;
  Barrier cluster_meets[2];  // When its results are staged, and when they have been read.
  Mergers mergers;
  int32_t news[3];
  int32_t inputs_are_ready;
  bool has_faults;  // In the lengths of a batch without a planner.
};

// One warp's view of a reader's buffers.
template <typename Config>
class ReaderMemory {
 public:
  using Control = StreamControl<Config>;
  static_assert(sizeof(Control) <= kStreamControlBytes);

  QUIRE_DEVICE ReaderMemory(uint32_t memory, int reader)
      : reader(reader),
        block(SharedAt<Control>(memory + (Config::kReaders * Config::kReaderBytes))),
        own(block.readers[reader]),
        start_(memory + (reader * Config::kReaderBytes)) {}

  // By every warp, since one would take them in turn.
  QUIRE_DEVICE void InitializeBarriers(int warp, int cluster_blocks) const {
    static_assert(Max(Config::kStages, 3) * Config::kReaders <= Config::kThreads / kWarpSize);
    constexpr int kConsumers = 4;
    const uint32_t index = static_cast<uint32_t>(warp) / Config::kReaders;
    auto& each = block.readers[static_cast<uint32_t>(warp) % Config::kReaders];
    if (Lane() != 0) return;
    if (index < Config::kStages) {
      each.stages[index].Initialize(Config::kLoadersPerReader * kWarpSize, kConsumers);
    }
    if (index < 2) each.queries_are_free[index].Initialize(kConsumers);
    if (warp < 2) block.cluster_meets[warp].Initialize(cluster_blocks);
  }

  QUIRE_DEVICE uint32_t start_of(int some_reader) const {
    return start_ + ((some_reader - reader) * Config::kReaderBytes);
  }

  // These two are for the current piece, and the next two for the current tile.
  QUIRE_DEVICE uint32_t queries() const { return start_ + (pieces_ % 2 * Config::kQueryBytes); }
  QUIRE_DEVICE Barrier& queries_are_free() const { return own.queries_are_free[pieces_ % 2]; }
  QUIRE_DEVICE uint32_t stage() const {
    return start_ + (2 * Config::kQueryBytes) + (stage_ * Config::kStageBytes);
  }
  QUIRE_DEVICE Handoff& handoff() const { return own.stages[stage_]; }

  QUIRE_DEVICE void WaitForRoomForQueries() const { queries_are_free().Wait((pieces_ / 2) - 1); }
  QUIRE_DEVICE void WaitForRoomForTile() const { handoff().WaitUntilEmpty(laps_); }
  QUIRE_DEVICE void WaitForTile() const { handoff().WaitUntilFull(laps_); }

  QUIRE_DEVICE int pieces() const { return static_cast<int>(pieces_); }
  QUIRE_DEVICE void NextPiece() { ++pieces_; }
  QUIRE_DEVICE void NextTile() {
    if (++stage_ < Config::kStages) return;
    stage_ = 0;
    ++laps_;
  }

  const int reader;
  Control& block;
  typename Control::Reader& own;

 private:
  uint32_t start_;
  uint32_t pieces_ = 0;
  int stage_ = 0;
  int laps_ = 0;
};

// A reader's tiles of one piece. A block's readers have a head each, or else the same. All the
// cluster's readers of a head take its tiles in turn. Each gets as many and at least one, be it
// empty, so that all their results leave through the same stage.
template <typename Config>
struct ReaderTiles {
  QUIRE_DEVICE ReaderTiles(const AttendParams& params, const NarrowPiece& piece, int reader)
      : shares_head(Config::kReaders > 1 && Uniform(piece.head_shift) == 0),
        head(Uniform(piece.kv_head) + (shares_head ? 0 : reader)),
        readers(params.span_blocks << int{shares_head}),
        place((RankInCluster() << int{shares_head}) + (shares_head ? reader : 0)),
        first_key(Uniform(piece.key_begin) + (place * kStreamKeys)),
        end(Uniform(piece.key_end) + (place * kStreamKeys)) {}

  QUIRE_DEVICE int stride() const { return readers * kStreamKeys; }

  // Returns whether there is another.
  QUIRE_DEVICE bool Advance() {
    first_key += stride();
    return first_key < end;
  }

  bool shares_head;
  int head;
  int readers;  // Of that head.
  int place;    // Among those.
  int first_key;
  int end;
};

}  // namespace quire::cuda
