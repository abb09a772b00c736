// The loader of the Hopper sparse kernel. Each of its warps fills 16 rows of every stage.
//
// A warp has its scheduler's share of the work to itself, and so waits out every dependent
// instruction. What counts here is to have few of those for each tile.

#pragma once

#include <cstdint>

#include "kernels/cuda/sparse/key_walk.cuh"
#include "kernels/cuda/sparse/sm90_stages.cuh"

namespace quire::cuda::sm90_sparse {

inline constexpr int kWarpRows = kKeys / kWarps;

// Where a warp's rows of each tile lie. Half its lanes find those of the even tiles, and half those
// of the odd ones. Eight lanes then copy each row, a panel at a time.
class Sources {
 public:
  QUIRE_DEVICE Sources(const AttendParams& params, const SparseParams& sparse,
                       const SparsePiece& piece, int list, int first_row)
      : cache_(sparse.lists[list].cache),
        table_(TableOf(sparse.lists[list], piece)),
        kv_head_(piece.kv_head),
        walk_(params, sparse, piece, list,
              first_row + (Lane() % kWarpRows) + (Lane() / kWarpRows * kKeys)),
        next_(cache_, cache_.keys, table_, walk_.Next()),
        is_half_aligned_(cache_.half_aligned) {}

  QUIRE_DEVICE int tiles() const { return Uniform(walk_.tiles()); }
  // A bit for each row of the tile that has a key.
  QUIRE_DEVICE uint32_t present() const { return present_; }

  // Moves on to tile number `tile`, which is the next.
  QUIRE_DEVICE void Advance(int tile) {
    if (tile % 2 == 0) {
      own_ = next_.Follow(cache_, cache_.keys, kv_head_);
      in_page_ = next_.in_page;
    }
    const int first_lane = tile % 2 * kWarpRows;
    present_ = __ballot_sync(kAllLanes, own_ != nullptr) >> first_lane;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      chunks_[i] = FromLane(own_, first_lane + Row(i)) + (Chunk() * kChunkBytes);
    }
  }

  // Once the tile's copies have started: this waits for the list.
  QUIRE_DEVICE void LookAhead(int tile) {
    if (tile % 2 == 0) next_ = {cache_, cache_.keys, table_, walk_.Next()};
  }

  // Fills the warp's rows of `panel` with the `bytes` that each row has at `offset`, and zeros.
  template <bool kMayBeHalfAligned>
  QUIRE_DEVICE void Start(uint32_t panel, int offset, int bytes = kPanelBytes) const {
    const auto start = [&]<int kBytes>(int byte) {
      const uint32_t wanted = (Chunk() * kChunkBytes) + byte < bytes ? present_ >> Row(0) : 0;
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        CopyAsync<kBytes, Reuse::kLikely>(panel + ChunkOffset<kKeys>(Row(i), Chunk()) + byte,
                                          chunks_[i] + offset + byte,
                                          (wanted & (1 << (4 * i))) == 0);
      }
    };
    if (kMayBeHalfAligned && is_half_aligned_) [[unlikely]] {
      start.template operator()<kChunkBytes / 2>(0);
      start.template operator()<kChunkBytes / 2>(kChunkBytes / 2);
    } else {
      start.template operator()<kChunkBytes>(0);
    }
  }

  // `scales` is that of the warp's first row.
  QUIRE_DEVICE void StartScales(const Packing& packing, int tile, const uint4* scales) const {
    if (Lane() / kWarpRows != tile % 2) return;
    const char* from = own_ + ScalesOffset(cache_, packing, in_page_);
#pragma unroll
    for (int byte = 0; byte < sizeof(uint4); byte += 8) {
      CopyAsync<8, Reuse::kLikely>(SharedAddress(scales + (Lane() % kWarpRows)) + byte, from + byte,
                                   own_ == nullptr || byte >= packing.scale_bytes);
    }
  }

  // For 16-bit rows, which have nowhere to wait but L2.
  QUIRE_DEVICE void Prefetch() const {
    const int last = cache_.keys.row_bytes - kPanelBytes;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (((present_ >> Row(i)) & 1) == 0) continue;
      PrefetchToL2(chunks_[i] + (Chunk() * (kPanelBytes - kChunkBytes)));
      if (Chunk() == kPanelChunks - 1) PrefetchToL2(chunks_[i] + last);
    }
  }

 private:
  static constexpr int kTurns = kWarpRows * kPanelChunks / kWarpSize;

  static QUIRE_DEVICE int Row(int turn) { return (4 * turn) + (Lane() / kPanelChunks); }
  static QUIRE_DEVICE int Chunk() { return Lane() % kPanelChunks; }

  const Cache& cache_;
  int64_t table_;
  int kv_head_;
  KeyWalk<kKeys, 2> walk_;
  PendingRow next_;
  bool is_half_aligned_;
  const char* own_;
  int in_page_;
  uint32_t present_;
  const char* chunks_[kTurns];
};

template <Element kType>
class Loader {
 public:
  QUIRE_DEVICE Loader(const AttendParams& params, const SparseParams& sparse, Shared& shared)
      : params_(params), sparse_(sparse), shared_(shared), turn_(shared) {}

  QUIRE_DEVICE void Run() {
#pragma unroll 1
    for (int number = blockIdx.x; number < sparse_.split.pieces; number += gridDim.x) {
#pragma unroll 1
      for (int list = 0; list < (sparse_.lists[1].length > 0 ? 2 : 1); ++list) {
        const SparsePiece piece = SparsePieceAt(params_, sparse_, number);
        Sources sources(params_, sparse_, piece, list, first_row_);
        if (list == 0) LoadQueries(piece);
        if (BytesOf(params_.shape.kv_type) == 2) {
          LoadWide(sources, sparse_.lists[list].cache.keys.row_bytes);
        } else {
          const PagedTensor& keys = sparse_.lists[list].cache.keys;
          LoadFp8(sources, keys.row_bytes, RelativeScale(keys, params_.cache.keys, piece.kv_head));
        }
      }
    }
    Open(Content::kNothing, 0);
    Close(kFront, false);
  }

 private:
  QUIRE_DEVICE uint32_t Own(uint32_t panel) const { return panel + (first_row_ * kPanelBytes); }
  QUIRE_DEVICE uint32_t Landing(int round) const {
    return Own(SharedAddress(shared_.landing)) + (round * kPanelStride);
  }

  QUIRE_DEVICE void Open(Content content, uint32_t present) {
    turn_.handoff(kFront).WaitUntilEmpty(turn_.use());
    if (ThreadHere() == 0) turn_.note().content = content;
    if (Lane() == 0) turn_.note().hidden[first_row_ / kWarpRows] = ~present;
  }

  QUIRE_DEVICE void OpenBack() { turn_.handoff(kBack).WaitUntilEmpty(turn_.use()); }

  // A lane arrives twice: for what it has stored, and for any copies into this part. The fence
  // before wgmma reads either is the scorer's, since one here would wait for the next tile's bytes.
  QUIRE_DEVICE void Close(int part, bool has_copies) {
    Barrier& full = turn_.handoff(part).full;
    if (has_copies) {
      full.ArriveAfterCopies();
    } else {
      full.Arrive();
    }
    full.Arrive();
  }

  QUIRE_DEVICE void LoadQueries(const SparsePiece& piece) {
    Open(Content::kQueries, 0);
    OpenBack();
    GatherQueries<kRows, kRotaryPanel>(params_, params_.query, kSparseValueDim, piece, first_row_,
                                       turn_.Panel(0));
    GatherQueries<kRows, 1>(params_, params_.query_rope, params_.shape.key_dim - kSparseValueDim,
                            piece, first_row_, turn_.Panel(kRotaryPanel));
    Close(kFront, true);
    Close(kBack, true);
    turn_.Advance();
  }

  QUIRE_DEVICE void LoadWide(Sources& sources, int row_bytes) {
    const int tiles = sources.tiles();
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      sources.Advance(tile);
      if (tile > 0) sources.Prefetch();
      Open(Content::kKeys, sources.present());
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel == kFrontPanels) {
          Close(kFront, true);
          OpenBack();
        }
        sources.Start<false>(
            Own(turn_.Panel(panel)), panel * kPanelBytes,
            panel < kRotaryPanel ? kPanelBytes : row_bytes - (panel * kPanelBytes));
      }
      Close(kBack, true);
      turn_.Advance();
      sources.LookAhead(tile);
    }
  }

  // A round's bytes for the next tile start as soon as this tile's have been read. The last round
  // has the rest of the row, which in a packed one is bf16.
  QUIRE_DEVICE void LoadFp8(Sources& sources, int row_bytes, float scale) {
    const Packing& packing = sparse_.packing;
    const bool is_packed = packing.group > 0;
    const int tiles = sources.tiles();
    const auto start = [&](int tile, int round) {
      if (tile < tiles) {
        const int offset =
            is_packed && round == kPackedRounds ? packing.tail_offset : round * kPanelBytes;
        if (is_packed && round == 0)
          sources.StartScales(packing, tile, shared_.scales + first_row_);
        sources.Start<true>(Landing(round), offset, row_bytes - offset);
      }
      CommitCopies();
    };
    if (tiles == 0) return;
    sources.Advance(0);
#pragma unroll 1
    for (int round = 0; round <= kPackedRounds; ++round) start(0, round);

    RoundShare<kKeys, kWarpRows> share(Lane());
    const auto read = [&](int tile, int round) {
      share.Read(Landing(round));
      start(tile + 1, round);
    };
    const auto await = [] {
      WaitForCopies<kPackedRounds>();
      __syncwarp();
    };
    const int fp8_panels = is_packed ? packing.fp8_elements / kPanelDims : kPanels;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const uint32_t present = sources.present();
      sources.LookAhead(tile);
      sources.Advance(tile + 1);
      await();
      const uint32_t plain = __float_as_uint(scale);
      const uint4 words =
          is_packed ? LoadSharedChunk(SharedAddress(&shared_.scales[first_row_ + share.row()]))
                    : uint4{plain, plain, plain, plain};
      RoundScales scales = {{words.x, words.y, words.z, words.w}};
      scales.Decode(packing, share.half());
#pragma unroll 1
      for (int round = 0; round < kPackedRounds; ++round) {
        read(tile, round);
        if (round == 0) Open(Content::kKeys, present);
        if (2 * round == kFrontPanels) OpenBack();
        share.Widen<kType>(Own(turn_.Panel(2 * round)), scales.Next(), ByConversion());
        if (2 * (round + 1) == kFrontPanels) Close(kFront, false);
        await();
      }
      read(tile, kPackedRounds);
      if (is_packed) {
        share.Copy(Own(turn_.Panel(fp8_panels)), false);
        if (fp8_panels < kRotaryPanel) share.Copy(Own(turn_.Panel(kRotaryPanel)), true);
      } else if (share.half() == 0) {
        share.Widen<kType>(Own(turn_.Panel(kRotaryPanel)), scale, ByConversion());
      }
      __syncwarp();
      Close(kBack, false);
      turn_.Advance();
    }
  }

  const AttendParams& params_;
  const SparseParams& sparse_;
  Shared& shared_;
  int first_row_ = kWarpRows * WarpHere();
  Turn turn_;
};

}  // namespace quire::cuda::sm90_sparse
