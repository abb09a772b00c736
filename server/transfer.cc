#include "server/transfer.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "backend/numeric.h"
#include "quire/dtype.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr size_t kAlignment = 256;
// Up to here the events that join two streams cost more than the copies that they would hide.
constexpr size_t kMaxInStreamBytes = size_t{256} << 10;
// Up to here a kernel stores its results across the bus sooner than a copy would start.
constexpr size_t kMaxDirectOutputBytes = size_t{64} << 10;

absl::Status WrongSize(const std::string& field, uint64_t found, uint64_t needed, const char* unit,
                       const TensorSpec& spec) {
  return InvalidArgument("%s has %d %s, but [%d, %d, %d] in %s takes %d", field, found, unit,
                         spec.tokens, spec.heads, spec.dim, DTypeName(spec.type), needed);
}

}  // namespace

Transfer::~Transfer() {
  if (!in_flight_) return;
  Device& device = access_.device;
  if (compute_) access_.executor.Observe(device.Synchronize(*compute_)).IgnoreError();
  access_.executor.Observe(device.Synchronize(staging_->copies->get())).IgnoreError();
}

Transfer::Part Transfer::Add(Item item) {
  items_.push_back(std::move(item));
  return items_.size() - 1;
}

absl::StatusOr<Transfer::Part> Transfer::AddInput(const v1::Tensor& tensor,
                                                  const TensorSpec& spec) {
  const bool as_values = !tensor.values().empty();
  if (int{!tensor.data().empty()} + int{as_values} + int{tensor.has_slice()} > 1) {
    return InvalidArgument("%s sets more than one of data, values and slice; set one", spec.field);
  }
  Item item = {.spec = spec, .bytes = spec.elements() * SizeOf(spec.type), .as_values = as_values};
  if (tensor.has_slice()) {
    QUIRE_RETURN_IF_ERROR(Locate(tensor.slice(), absl::StrCat(spec.field, ".slice"), item));
  } else if (as_values) {
    if (const auto count = static_cast<uint64_t>(tensor.values_size()); count != spec.elements()) {
      return WrongSize(absl::StrCat(spec.field, ".values"), count, spec.elements(), "numbers",
                       spec);
    }
    item.source = tensor.values().data();
  } else {
    if (tensor.data().size() != item.bytes) {
      return WrongSize(absl::StrCat(spec.field, ".data"), tensor.data().size(), item.bytes, "bytes",
                       spec);
    }
    item.source = tensor.data().data();
  }
  return Add(std::move(item));
}

Transfer::Part Transfer::AddArray(const void* data, size_t bytes) {
  return Add({.bytes = bytes, .source = data});
}

Transfer::Part Transfer::AddScratch(size_t bytes) {
  return Add({.role = Role::kScratch, .bytes = bytes});
}

absl::StatusOr<Transfer::Part> Transfer::AddOutput(const TensorSpec& spec,
                                                   const v1::RegionSlice* slice, v1::Tensor& reply,
                                                   bool as_values) {
  Item item = {.role = Role::kOutput, .spec = spec, .bytes = spec.elements() * SizeOf(spec.type)};
  if (slice != nullptr) {
    QUIRE_RETURN_IF_ERROR(Locate(*slice, spec.field, item));
    return Add(std::move(item));
  }
  item.reply = &reply;
  item.as_values = as_values;
  reply_bytes_ += as_values ? spec.elements() * sizeof(float) : item.bytes;
  const uint64_t limit = access_.messages.max_message_bytes();
  if (reply_bytes_ + kResponseFramingBytes > limit) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s would make a response of %d bytes, but max_message_bytes is %d; send fewer tokens",
        spec.field, reply_bytes_ + kResponseFramingBytes, limit));
  }
  return Add(std::move(item));
}

absl::Status Transfer::Locate(const v1::RegionSlice& slice, const std::string& field,
                              Item& item) const {
  if (regions_ == nullptr) {
    return InvalidArgument("%s is set, but only a session has regions; send the data", field);
  }
  QUIRE_ASSIGN_OR_RETURN(item.region, regions_->Find(slice, field));
  if (slice.size() != item.bytes) {
    return WrongSize(field + ".size", slice.size(), item.bytes, "bytes", item.spec);
  }
  item.region_offset = slice.offset();
  return item.staged() ? item.region->CheckHolds(slice.offset(), item.bytes, field)
                       : absl::OkStatus();
}

Transfer::Range Transfer::LayOut(Role role, size_t begin) {
  Range range = {begin, begin};
  for (Item& item : items_) {
    if (item.role != role || !item.staged()) continue;
    item.staging_offset = range.end;
    range.end += (item.bytes + kAlignment - 1) / kAlignment * kAlignment;
  }
  return range;
}

absl::Status Transfer::Run(const Call& call, const Work& work) {
  inputs_ = LayOut(Role::kInput, 0);
  outputs_ = LayOut(Role::kOutput, inputs_.end);
  const size_t bytes = LayOut(Role::kScratch, outputs_.end).end;
  if (bytes > access_.staging.max_bytes()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the call needs %d bytes of staging, but max_staging_bytes is %d; send fewer tokens", bytes,
        access_.staging.max_bytes()));
  }
  absl::StatusOr<StagingPool::Lease> lease = access_.staging.Acquire(bytes, call);
  if (!lease.ok()) return access_.executor.Observe(lease.status());
  staging_ = *std::move(lease);
  for (const Item& item : items_) {
    if (item.role == Role::kInput && item.staged()) QUIRE_RETURN_IF_ERROR(Gather(item));
  }
  in_flight_ = true;
  return access_.executor.Observe(Enqueue(call, work));
}

absl::Status Transfer::Gather(const Item& item) const {
  std::byte* const to = staging_->pinned.get() + item.staging_offset;
  if (item.region != nullptr) {
    return item.region->Read(item.region_offset, to, item.bytes, item.spec.field);
  }
  if (item.as_values) {
    StoreElements(item.spec.type, {static_cast<const float*>(item.source), item.spec.elements()},
                  to);
  } else if (item.bytes > 0) {
    std::memcpy(to, item.source, item.bytes);
  }
  return absl::OkStatus();
}

absl::Status Transfer::Enqueue(const Call& call, const Work& work) {
  if (outputs_.end <= kMaxInStreamBytes) {
    return access_.executor.Run(call, [&](Stream stream) {
      compute_ = stream;
      QUIRE_RETURN_IF_ERROR(Upload(stream));
      QUIRE_RETURN_IF_ERROR(work(stream));
      return Download(stream);
    });
  }
  const Stream copies = staging_->copies->get();
  QUIRE_RETURN_IF_ERROR(Upload(copies));
  QUIRE_RETURN_IF_ERROR(staging_->uploaded->Record(copies));
  QUIRE_RETURN_IF_ERROR(access_.executor.Run(call, [&](Stream stream) {
    compute_ = stream;
    QUIRE_RETURN_IF_ERROR(staging_->uploaded->Block(stream));
    QUIRE_RETURN_IF_ERROR(work(stream));
    return staging_->computed->Record(stream);
  }));
  QUIRE_RETURN_IF_ERROR(staging_->computed->Block(copies));
  return Download(copies);
}

absl::Status Transfer::Upload(Stream stream) const {
  if (inputs_.size() == 0 || UsesPinned(Role::kInput)) return absl::OkStatus();
  return access_.device.Copy(staging_->memory.get(), staging_->pinned.get(), inputs_.size(),
                             stream);
}

absl::Status Transfer::Download(Stream stream) const {
  if (outputs_.size() > 0 && !UsesPinned(Role::kOutput)) {
    QUIRE_RETURN_IF_ERROR(access_.device.Copy(staging_->pinned.get() + outputs_.begin,
                                              staging_->memory.get() + outputs_.begin,
                                              outputs_.size(), stream));
  }
  return staging_->done->Record(stream);
}

bool Transfer::UsesPinned(Role role) const {
  if (staging_->memory == nullptr) return true;
  return role == Role::kOutput && staging_->mapped && outputs_.size() <= kMaxDirectOutputBytes;
}

void* Transfer::Address(Part part) const {
  const Item& item = items_[part];
  if (!item.staged()) return item.region->device_memory() + item.region_offset;
  const Buffer& buffer = UsesPinned(item.role) ? staging_->pinned : staging_->memory;
  return buffer.get() + item.staging_offset;
}

bool Transfer::Ready() const { return staging_->done->Reached().value_or(true); }

absl::StatusOr<ByteBudget::Lease> Transfer::Finish(const Call& call) {
  QUIRE_RETURN_IF_ERROR(access_.executor.Observe(staging_->done->Synchronize()));
  in_flight_ = false;
  QUIRE_ASSIGN_OR_RETURN(ByteBudget::Lease lease, access_.messages.ForResponse(reply_bytes_, call));
  for (const Item& item : items_) {
    if (item.role == Role::kOutput && item.staged()) QUIRE_RETURN_IF_ERROR(Deliver(item));
  }
  return lease;
}

absl::Status Transfer::Deliver(const Item& item) const {
  const std::byte* const from = staging_->pinned.get() + item.staging_offset;
  if (item.region != nullptr) {
    return item.region->Write(item.region_offset, from, item.bytes, item.spec.field);
  }
  if (item.as_values) {
    auto& values = *item.reply->mutable_values();
    values.Resize(static_cast<int>(item.spec.elements()), 0);
    LoadElements(item.spec.type, from, {values.mutable_data(), item.spec.elements()});
  } else {
    item.reply->mutable_data()->assign(reinterpret_cast<const char*>(from), item.bytes);
  }
  return absl::OkStatus();
}

}  // namespace quire
