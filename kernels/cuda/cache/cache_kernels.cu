// The kernels that write to a cache: by slot, by position in a scheduled batch, and page to page.

#include <cstdint>

#include "kernels/cuda/cache/packed_rows.cuh"
#include "kernels/cuda/common/store_token.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/planner/lanes.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {
namespace {

// Calls visit(token, KV head, store) for every store of `tokens` tokens.
template <typename Visit>
QUIRE_DEVICE void ForEachStore(const Shape& shape, int64_t tokens, Visit visit) {
  const int stores = StoresPerHead(shape);
  const int token_stores = shape.kv_heads * stores;
  ForEachInGrid(tokens * token_stores, [&](int64_t index) {
    const auto rest = static_cast<int>(index % token_stores);
    visit(index / token_stores, rest / stores, rest % stores);
  });
}

__global__ void __launch_bounds__(kSimpleThreads)
    Write(const __grid_constant__ WriteParams params) {
  WaitForPreviousKernel();
  LetNextKernelStart();
  const Paging& paging = params.cache.paging;
  ForEachStore(params.shape, params.tokens, [&](int64_t token, int head, int store) {
    const int64_t slot = params.slots[token];
    if (slot < 0) return;
    const int64_t page = slot / paging.page_size.value();
    const auto in_page = static_cast<int32_t>(slot - (page * paging.page_size.value()));
    StoreInAnyFormat(
        params.shape, params.cache, params.packing, params.source,
        {{.token = static_cast<int32_t>(token)}, head}, store, in_page,
        [&](const PagedTensor& tensor) { return RowInPage(paging, tensor, page, in_page, head); });
  });
}

__global__ void __launch_bounds__(kSimpleThreads)
    Append(const __grid_constant__ AttendParams params, const __grid_constant__ Packing packing) {
  WaitForPreviousKernel();
  LetNextKernelStart();
  const Sequence* sequences = params.work.sequences;
  ForEachStore(params.shape, params.batch.tokens, [&](int64_t token, int head, int store) {
    const Sequence sequence = sequences[FindLastAtMost(
        params.batch.sequences, token, [&](int32_t s) { return sequences[s].first_token; })];
    const int index = static_cast<int>(token) - sequence.first_token;
    const int key = sequence.kv_len - sequence.q_len + index;
    if (index < 0 || index >= sequence.q_len || key < 0 || !IsSound(params, sequence)) return;
    // Key ranges may leave out a new token, and so its page may not have been checked.
    const bool is_checked = KeysOf(sequence).Contains(key) || params.mask.ranges == nullptr;
    if (!is_checked && !ArePagesSound<1>(params, sequence, {key, key + 1}, 0, 1)) return;
    StoreInAnyFormat(params.shape, params.cache, packing, params.append,
                     {QueryOf(sequence, index), head}, store,
                     params.cache.paging.page_size.Remainder(key), [&](const PagedTensor& tensor) {
                       return FindRow(params.cache.paging, tensor, sequence.table, key, head);
                     });
  });
}

__global__ void __launch_bounds__(kSimpleThreads)
    DirectAppend(const __grid_constant__ AttendParams params) {
  PrefetchParams(params);
  PrefetchBatch(params.batch);
  WaitForPreviousKernel();
  LetNextKernelStart();
  const Sequence sequence = BatchLanes(params)[static_cast<int>(blockIdx.x)];
  const EntryRange entries =
      ScanEntries<4>(params.batch, sequence, KeysOf(sequence), Thread(), kSimpleThreads);
  CheckedSequence checked = {sequence, {}};
  CheckEntries(params.batch, entries, checked);
  if (__syncthreads_and(IsSound(params, checked)) == 0) return;
  AppendKeys(params, sequence, {0, sequence.kv_len}, 0, params.shape.kv_heads);
}

__global__ void __launch_bounds__(kSimpleThreads)
    CopyPages(const __grid_constant__ CopyParams params) {
  WaitForPreviousKernel();
  LetNextKernelStart();
  const Cache& cache = params.cache;
  const int page_size = cache.paging.page_size.value();
  const int key_stores = params.shape.key_dim / kStoreWidth;
  ForEachStore(
      params.shape, int64_t{params.count} * page_size, [&](int64_t token, int head, int store) {
        const PagedTensor& tensor = store < key_stores ? cache.keys : cache.values;
        const auto row = [&](const Indices& pages) {
          return RowInPage(cache.paging, tensor, pages[token / page_size],
                           static_cast<int32_t>(token % page_size), head);
        };
        const char* from = row(params.sources);
        char* to = row(params.destinations);
        if (from == nullptr || to == nullptr) return;
        const int index = store < key_stores ? store : store - key_stores;
        if (params.shape.kv_type == Element::kPacked) {
          CopyPacked(cache, params.packing, from, to, store,
                     static_cast<int32_t>(token % page_size));
        } else if (BytesOf(params.shape.kv_type) == 1) {
          reinterpret_cast<uint2*>(to)[index] = reinterpret_cast<const uint2*>(from)[index];
        } else {
          reinterpret_cast<uint4*>(to)[index] = reinterpret_cast<const uint4*>(from)[index];
        }
      });
}

}  // namespace

Kernel WriteKernel() { return AsKernel(Write); }
Kernel AppendKernel() { return AsKernel(Append); }
Kernel DirectAppendKernel() { return AsKernel(DirectAppend); }
Kernel CopyPagesKernel() { return AsKernel(CopyPages); }

}  // namespace quire::cuda
