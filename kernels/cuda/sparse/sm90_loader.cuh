// The loader of the Hopper sparse kernel. Each of its warps fills 16 rows of every stage.
//
// A warp has its scheduler's share of the work to itself, and so waits out every dependent
// instruction and every branch. So a tile's work is straight code, with constant offsets.

#pragma once

#include <cstdint>

#include "kernels/cuda/sparse/key_walk.cuh"
#include "kernels/cuda/sparse/row_gather.cuh"
#include "kernels/cuda/sparse/sm90_stages.cuh"

namespace quire::cuda::sm90_sparse {

inline constexpr int kWarpRows = kKeys / kWarps;

// Where a warp's rows of each tile lie. Eight lanes copy each row, a panel at a time.
class Sources {
 public:
  QUIRE_DEVICE Sources(const AttendParams& params, const SparseParams& sparse,
                       const SparsePiece& piece, int list, int first_row)
      : cache_(sparse.lists[list].cache),
        table_(TableOf(sparse.lists[list], piece)),
        kv_head_(piece.kv_head),
        walk_(params, sparse, piece, list, first_row + (lane_ % kWarpRows)) {
    LookAhead();
  }

  QUIRE_DEVICE int tiles() const { return Uniform(walk_.tiles()); }
  // A bit for each row of the tile that has a key.
  QUIRE_DEVICE uint32_t present() const { return present_; }
  // Row lane_ % kWarpRows, and its place in its page.
  QUIRE_DEVICE const char* own() const { return own_; }
  QUIRE_DEVICE int in_page() const { return in_page_; }

  // To the next tile. Past the last, no row has a key.
  QUIRE_DEVICE void Advance() {
    own_ = next_.Follow(cache_, cache_.keys, kv_head_);
    in_page_ = next_.in_page;
    present_ = __ballot_sync(kAllLanes, own_ != nullptr);
#pragma unroll
    for (int i = 0; i < kTurns; ++i) chunks_[i] = FromLane(own_, Row(i)) + (Chunk() * kChunkBytes);
  }

  // Once between calls of Advance.
  QUIRE_DEVICE void LookAhead() { next_ = {cache_, cache_.keys, table_, walk_.Next()}; }

  // Fills the warp's rows of `panel` with the `bytes` that each row has at `offset`, and zeros.
  QUIRE_DEVICE void Start(uint32_t panel, int offset, int bytes = kPanelBytes) const {
    const uint32_t wanted = Chunk() * kChunkBytes < bytes ? present_ >> Row(0) : 0;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      // Four rows further on, the swizzle flips the chunk's top bit.
      const uint32_t chunk = ChunkOffset<kKeys>(Row(0), Chunk()) ^ (i % 2 * 4 * kChunkBytes);
      CopyAsync<kChunkBytes, Reuse::kLikely>(panel + chunk + (4 * i * kPanelBytes),
                                             chunks_[i] + offset, (wanted & (1 << (4 * i))) == 0);
    }
  }

  // `scales` is that of the warp's first row.
  QUIRE_DEVICE void StartScales(const Packing& packing, const uint4* scales) const {
    const int lane = LaneHere();
    const int byte = lane / kWarpRows * 8;
    CopyAsync<8, Reuse::kLikely>(SharedAddress(scales + (lane % kWarpRows)) + byte,
                                 own_ + ScalesOffset(cache_, packing, in_page_) + byte,
                                 own_ == nullptr || byte >= packing.scale_bytes);
  }

 private:
  static constexpr int kTurns = kWarpRows * kPanelChunks / kWarpSize;

  QUIRE_DEVICE int Row(int turn) const { return (4 * turn) + (lane_ / kPanelChunks); }
  QUIRE_DEVICE int Chunk() const { return lane_ % kPanelChunks; }

  int lane_ = LaneHere();
  const Cache& cache_;
  int64_t table_;
  int kv_head_;
  KeyWalk<kKeys> walk_;
  PendingRow next_;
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
    // One loop takes pieces and their lists, or a piece would stay in registers for its next list.
#pragma unroll 1
    for (uint32_t at = 2 * blockIdx.x; at / 2 < sparse_.split.pieces;
         at = at % 2 == 0 && sparse_.lists[1].length > 0 ? at + 1 : 2 * ((at / 2) + gridDim.x)) {
      const int list = at % 2;
      const SparsePiece piece = SparsePieceAt(params_, sparse_, at / 2);
      if (list == 0) LoadQueries(piece);
      const Cache& cache = sparse_.lists[list].cache;
      const float scale = RelativeScale(cache.keys, params_.cache.keys, piece.kv_head);
      Sources sources(params_, sparse_, piece, list, first_row_);
      if (BytesOf(params_.shape.kv_type) == 2) {
        LoadWide(sources, cache.keys.row_bytes);
      } else if (UsesLanding(params_, sparse_)) {
        LandFp8(sources, cache.keys.row_bytes, scale);
      } else {
        LoadUnaligned(sources, cache, scale);
      }
    }
    PassLanding(Content::kNothing);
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
    if (LaneHere() == 0) turn_.note().hidden[first_row_ / kWarpRows] = ~present;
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

  // start() begins the copies into one part of the landing.
  template <typename Start>
  QUIRE_DEVICE void Land(Part part, Content content, float scale, Start start) {
    Handoff& landed = shared_.landed[part];
    landed.WaitUntilEmpty(turn_.number());
    if (part == kFront && ThreadHere() == 0) {
      shared_.landing_content = content;
      shared_.landing_scale = scale;
    }
    start();
    landed.full.ArriveAfterCopies();
    landed.full.Arrive();
  }

  // For a turn without keys.
  QUIRE_DEVICE void PassLanding(Content content) {
    if (!UsesLanding(params_, sparse_)) return;
    Land(kFront, content, 0, [] {});
    Land(kBack, content, 0, [] {});
  }

  QUIRE_DEVICE void LoadQueries(const SparsePiece& piece) {
    PassLanding(Content::kQueries);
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
#pragma unroll 1
    for (int tiles = sources.tiles(); tiles > 0; --tiles) {
      sources.Advance();
      sources.LookAhead();
      Open(Content::kKeys, sources.present());
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel == kFrontPanels) {
          Close(kFront, true);
          OpenBack();
        }
        sources.Start(Own(turn_.Panel(panel)), panel * kPanelBytes,
                      panel < kRotaryPanel ? kPanelBytes : row_bytes - (panel * kPanelBytes));
      }
      Close(kBack, true);
      turn_.Advance();
    }
  }

  // The weighers widen four rounds. The rest of a row, which in a packed one is bf16, is a fifth
  // for this warp.
  QUIRE_DEVICE void LandFp8(Sources& sources, int row_bytes, float scale) {
    const Packing& packing = sparse_.packing;
    const bool is_packed = packing.group > 0;
    const int fp8_panels = packing.fp8_elements / kPanelDims;
    const int rest = is_packed ? packing.tail_offset : kPackedRounds * kPanelBytes;
    const auto start = [&](int round) { sources.Start(Landing(round), round * kPanelBytes); };
#pragma unroll 1
    for (int tiles = sources.tiles(); tiles > 0; --tiles) {
      sources.Advance();
      Land(kFront, Content::kKeys, scale, [&] {
        start(0), start(1);
        if (is_packed) sources.StartScales(packing, shared_.scales + first_row_);
      });
      sources.Start(Landing(kPackedRounds), rest, row_bytes - rest);
      CommitCopies();
      Land(kBack, Content::kKeys, scale, [&] { start(2), start(3); });
      CommitCopies();
      sources.LookAhead();

      Open(Content::kKeys, sources.present());
      Close(kFront, false);
      WaitForCopies<1>();
      __syncwarp();
      const RoundShare<kKeys, kWarpRows> share(LaneHere());
      OpenBack();
      if (is_packed) {
        share.CopyFrom(Landing(kPackedRounds), Own(turn_.Panel(fp8_panels)));
        if (fp8_panels < kRotaryPanel) share.Clear(Own(turn_.Panel(kRotaryPanel)));
      } else if (share.half() == 0) {
        share.WidenFrom<kType>(Landing(kPackedRounds), Own(turn_.Panel(kRotaryPanel)), scale,
                               ByConversion());
      }
      __syncwarp();
      Close(kBack, false);
      turn_.Advance();
    }
  }

  // For FP8 rows that are aligned to only eight bytes.
  QUIRE_DEVICE void LoadUnaligned(Sources& sources, const Cache& cache, float scale) {
#pragma unroll 1
    for (int tiles = sources.tiles(); tiles > 0; --tiles) {
      sources.Advance();
      Open(Content::kKeys, sources.present());
      OpenBack();
      RowGather<kType, kKeys, kWarpRows, kPanels> gather(sparse_.packing);
      gather.StartFp8(Own(turn_.Panel(0)), cache, cache.keys, sources.own(), sources.in_page(),
                      scale);
      CommitCopies();
      WaitForCopies<0>();
      gather.Widen(ByConversion());
      sources.LookAhead();
      Close(kFront, false);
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
