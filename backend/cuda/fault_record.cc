#include "backend/cuda/fault_record.h"

#include <atomic>
#include <deque>
#include <mutex>
#include <string>

#include "absl/strings/str_format.h"
#include "backend/cuda_device/runtime.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using cuda::Field;

struct FreeRecords {
  std::mutex mutex;
  std::deque<cuda::Fault*> records;
};

FreeRecords& Free() {
  static auto* const free = new FreeRecords;
  return *free;
}

absl::Status AllocatePage(int device, std::deque<cuda::Fault*>& records) {
  constexpr int kCount = 4096 / sizeof(cuda::Fault);
  const ScopedDevice scope(device);
  // A backend's first use may be while a graph is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cuda::Fault* page = nullptr;
  const cudaError_t error =
      cudaHostAlloc(reinterpret_cast<void**>(&page), kCount * sizeof(cuda::Fault),
                    cudaHostAllocPortable | cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  QUIRE_RETURN_IF_ERROR(CudaStatus(error, "allocating pinned memory"));
  for (int i = 0; i < kCount; ++i) records.push_back(page + i);
  return absl::OkStatus();
}

std::string Explain(const cuda::Fault& fault) {
  const auto [field, index, value, bound] = fault;
  const auto within = [&](const char* name, const char* bound_name) {
    return absl::StrFormat("%s[%d] is %d; it must be from 0 to %s, which is %d", name, fault.index,
                           fault.value, bound_name, fault.bound);
  };
  const auto descends = [&](const char* name) {
    return absl::StrFormat("%s[%d] is %d, after %d; offsets are running totals, so must ascend",
                           name, fault.index, fault.value, fault.bound);
  };
  switch (field) {
    case Field::kNone:
      break;
    case Field::kQueryOffsets:
      return within("q_offsets", "num_tokens");
    case Field::kQueryOrder:
      return descends("q_offsets");
    case Field::kQueryLengths:
      return within("q_lens", "its rows of Q");
    case Field::kQueryLimit:
      return absl::StrFormat(
          "a sequence's query length is %d, in sequence %d; it must be at most the plan's "
          "max_query_len, and 64 under a tree_mask, which comes to %d",
          value, index, bound);
    case Field::kRows:
      return within("pages.rows", "pages.num_rows - 1");
    case Field::kPageOffsets:
      return within("pages.offsets", "the length of what it indexes");
    case Field::kPageOrder:
      return descends("pages.offsets");
    case Field::kKvLengths:
      return absl::StrFormat(
          "kv_lens[%d] gives %d keys, but its part of the page table has room for 0 to %d; reserve "
          "room for the new tokens too",
          index, value, bound);
    case Field::kKvStarts:
      return within("kv_starts", "the longest length");
    case Field::kTotalLengths:
      return within("shard.total_lens", "the longest length");
    case Field::kShare:
      return absl::StrFormat(
          "kv_lens[%d] gives %d keys; it must be %d, this rank's share of shard.total_lens", index,
          value, bound);
    case Field::kEntries:
      return absl::StrFormat(
          "pages.entries holds %d for a page of sequence %d that a query sees; the page table must "
          "name a page from 0 to cache.num_pages - 1 there",
          value, index);
    case Field::kKeyPages:
    case Field::kValuePages:
      return absl::StrFormat("pages.%s is null for a page of sequence %d that a query sees",
                             field == Field::kKeyPages ? "key_pages" : "value_pages", index);
    case Field::kFirstKeys:
    case Field::kLastKeys:
      return absl::StrFormat(
          "key_ranges.%s[%d] is %d, after %d; a bound must not decrease along a sequence",
          field == Field::kFirstKeys ? "first" : "last", index, value, bound);
  }
  return {};
}

}  // namespace

absl::StatusOr<std::unique_ptr<FaultRecord>> FaultRecord::Create(int device) {
  FreeRecords& free = Free();
  const std::lock_guard lock(free.mutex);
  if (free.records.empty()) QUIRE_RETURN_IF_ERROR(AllocatePage(device, free.records));
  cuda::Fault* fault = free.records.front();
  free.records.pop_front();
  *fault = {};
  return std::unique_ptr<FaultRecord>(new FaultRecord(fault));
}

FaultRecord::~FaultRecord() {
  const std::lock_guard lock(Free().mutex);
  Free().records.push_back(fault_);
}

absl::Status FaultRecord::Take() const {
  const std::atomic_ref field(fault_->field);
  if (field.load(std::memory_order_acquire) == Field::kNone) [[likely]] {
    return absl::OkStatus();
  }
  cuda::Fault fault = {Field::kNone, fault_->index, fault_->value, fault_->bound};
  fault.field = field.exchange(Field::kNone);
  if (fault.field == Field::kNone) return absl::OkStatus();  // Another thread has taken it.
  return InvalidArgument(
      "%s. That was in an earlier call on this GPU, whose rows for it are NaN; this call has done "
      "nothing",
      Explain(fault));
}

}  // namespace quire
