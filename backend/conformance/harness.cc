#include "backend/conformance/harness.h"

#include "absl/strings/match.h"
#include "util/status_macros.h"

namespace quire::conformance {

absl::Status ExpectRefusal(const absl::Status& status, const std::string& word) {
  if ((absl::IsInvalidArgument(status) || absl::IsUnimplemented(status)) &&
      absl::StrContains(status.message(), word)) {
    return absl::OkStatus();
  }
  return Failure("expected a refusal that names %s, but got %s", word, status.ToString());
}

absl::Status Harness::Open() {
  if (stream_ != nullptr) return absl::OkStatus();
  QUIRE_ASSIGN_OR_RETURN(backend_, CreateBackend(name_, options_));
  QUIRE_ASSIGN_OR_RETURN(stream_, device().CreateStream());
  return absl::OkStatus();
}

void Harness::Close() {
  stream_.reset();
  split_backends_.clear();
  backend_.reset();
}

absl::Status Harness::Synchronize() const {
  return stream_ == nullptr ? absl::OkStatus() : device().Synchronize(stream());
}

absl::StatusOr<AttentionBackend*> Harness::WithSplits(int kv_splits) {
  if (kv_splits == 0) return backend_.get();
  std::unique_ptr<AttentionBackend>& backend = split_backends_[kv_splits];
  if (backend == nullptr) {
    BackendOptions options = options_;
    options.kv_splits = kv_splits;
    QUIRE_ASSIGN_OR_RETURN(backend, CreateBackend(name_, options));
  }
  return backend.get();
}

Harness Harness::OnNextDevice() const {
  BackendOptions options = options_;
  ++options.device;
  return {name_, options};
}

std::byte* DeviceMemory::Allocate(size_t bytes) {
  if (!status_.ok()) return nullptr;
  if (next_ == allocations_.size()) {
    absl::StatusOr<Buffer> buffer = harness_->device().Allocate(bytes);
    if (!buffer.ok()) {
      const bool full = absl::IsResourceExhausted(buffer.status());
      status_ = full ? Skip(std::string(buffer.status().message())) : buffer.status();
      return nullptr;
    }
    allocations_.push_back({*std::move(buffer), bytes});
  }
  if (allocations_[next_].bytes != bytes) {
    status_ = Failure("the case reuses a tensor of %d bytes for one of %d",
                      allocations_[next_].bytes, bytes);
    return nullptr;
  }
  return allocations_[next_++].buffer.get();
}

IndexArray DeviceMemory::UploadIndices(const std::vector<int64_t>& indices, bool as_int64) {
  if (as_int64) return Upload(indices);
  return Upload(std::vector<int32_t>(indices.begin(), indices.end()));
}

void DeviceMemory::Write(std::byte* destination, std::span<const std::byte> source) {
  if (!status_.ok()) return;
  status_ = harness_->device().Copy(destination, source.data(), source.size(), harness_->stream());
  status_.Update(harness_->Synchronize());
}

std::vector<std::byte> DeviceMemory::Read(const void* source, size_t bytes) {
  std::vector<std::byte> copy(bytes);
  if (!status_.ok()) return copy;
  status_ = harness_->device().Copy(copy.data(), source, bytes, harness_->stream());
  status_.Update(harness_->Synchronize());
  return copy;
}

void DeviceMemory::Poison(void* destination, size_t bytes, std::byte poison) {
  if (!status_.ok()) return;
  status_ = harness_->device().Fill(destination, std::to_integer<uint8_t>(poison), bytes,
                                    harness_->stream());
}

absl::Status DeviceMemory::Finish() {
  status_.Update(harness_->Synchronize());
  return status_;
}

}  // namespace quire::conformance
