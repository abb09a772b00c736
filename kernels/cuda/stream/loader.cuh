// A loader warp brings its share of a reader's queries and tiles. It has an address for each key,
// so every kind of page table takes the same path, and what a sequence lacks arrives as zeros.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/records.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/stream/memory.cuh"

namespace quire::cuda {

template <typename Config>
class StreamLoader {
 public:
  QUIRE_DEVICE StreamLoader(const AttendParams& params, uint32_t memory, int loader)
      : params_(params),
        cache_(params.cache),
        memory_(memory, loader / Config::kLoadersPerReader),
        share_(loader % Config::kLoadersPerReader) {}

  // The queries have landed when the first tile has.
  QUIRE_DEVICE void Load(const NarrowPiece& piece) {
    ReaderTiles<Config> tiles(params_, piece, memory_.reader);
    const int64_t table = piece.sequence.table;
    const KeyRange keys = KeysOf(piece);
    int key = tiles.first_key + (share_ * kRows) + (Lane() % kRows);
    Entries entries = Read(table, keys, key);
    LoadQueries(piece, tiles.head);
#pragma unroll 1
    do {
      const char* key_row = FollowEntry(cache_.paging, cache_.keys, entries.key, key, tiles.head);
      const char* value_row =
          FollowEntry(cache_.paging, cache_.values, entries.value, key, tiles.head);
      key += tiles.stride();
      entries = Read(table, keys, key);
      // While the card streams, a miss takes longer than a tile does.
      if (const int later = key + ((1 + (Lane() % 4)) * tiles.stride()); later < keys.end) {
        PrefetchEntry(cache_.paging, cache_.keys.entries, table, later);
      }
      memory_.WaitForRoomForTile();
      Copy<Config::kKeyDim>(0, key_row, cache_.keys);
      if constexpr (!Config::kIsLatent) {
        Copy<Config::kValueDim>(Config::kValuesOffset, value_row, cache_.values);
      }
      memory_.handoff().full.ArriveAfterCopies();
      memory_.NextTile();
    } while (tiles.Advance());
    memory_.NextPiece();
  }

 private:
  static constexpr int kRows = kStreamKeys / Config::kLoadersPerReader;

  struct Entries {
    uint64_t key;
    uint64_t value;
  };

  QUIRE_DEVICE Entries Read(int64_t table, KeyRange keys, int key) const {
    const auto read = [&](const PagedTensor& tensor) {
      return ReadEntry(cache_.paging, tensor.entries, table, key, keys.Contains(key));
    };
    return {read(cache_.keys), Config::kIsLatent ? kNoPage : read(cache_.values)};
  }

  template <int kDim>
  QUIRE_DEVICE void Copy(int offset, const char* row, const PagedTensor& tensor) const {
    constexpr int kChunks = kDim * BytesOf(Config::kKvType) / kChunkBytes;
    RowCopy<kStreamKeys, kRows, kChunks>::template StartStored<Config::kKvType>(
        cache_, memory_.stage() + offset + (share_ * kRows * kPanelBytes), row, tensor.row_bytes);
  }

  QUIRE_DEVICE void LoadQueries(const Piece& piece, int head) const {
    constexpr int kValueChunks = Config::kValueDim * 2 / kChunkBytes;
    const int rows = Config::HasFewRows(piece) ? Config::kFewRows : kStreamRows;
    const int key_dim = params_.shape.key_dim;
    memory_.WaitForRoomForQueries();
#pragma unroll 1
    for (int first = 8 * share_; first < rows; first += 8 * Config::kLoadersPerReader) {
      const int index = first + (Lane() % 8);
      const QueryRow row = RowOf(params_, piece, head, index);
      const auto source = [&](const RowTensor& tensor) {
        return index < piece.rows ? AddressOf(tensor, row) : nullptr;
      };
      const uint32_t to = memory_.queries() + (first * kPanelBytes);
      RowCopy<kStreamRows, 8, kValueChunks>::Start(to, source(params_.query), 2 * key_dim);
      if constexpr (Config::kIsLatent) {
        RowCopy<kStreamRows, 8, kPanelChunks>::Start(
            to, source(params_.query_rope), 2 * (key_dim - Config::kValueDim), kValueChunks);
      }
    }
  }

  const AttendParams& params_;
  const Cache& cache_;
  ReaderMemory<Config> memory_;
  int share_;
};

}  // namespace quire::cuda
