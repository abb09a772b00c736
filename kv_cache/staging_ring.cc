#include "kv_cache/staging_ring.h"

#include "util/status_macros.h"

namespace quire {

absl::StatusOr<StagingRing> StagingRing::Create(Device& device, size_t slot_values) {
  constexpr size_t kSlots = 32;
  StagingRing ring;
  ring.slot_values_ = slot_values;
  QUIRE_ASSIGN_OR_RETURN(ring.memory_,
                         device.AllocatePinned(kSlots * slot_values * sizeof(int32_t)));
  ring.slot_read_.resize(kSlots);
  for (std::unique_ptr<Event>& event : ring.slot_read_) {
    QUIRE_ASSIGN_OR_RETURN(event, device.CreateEvent());
  }
  return ring;
}

absl::Status StagingRing::Use(Stream stream,
                              absl::FunctionRef<absl::Status(absl::Span<int32_t>)> send) {
  const size_t slot = next_;
  next_ = (next_ + 1) % slot_read_.size();
  QUIRE_RETURN_IF_ERROR(slot_read_[slot]->Synchronize());
  absl::Status status =
      send({reinterpret_cast<int32_t*>(memory_.get()) + slot * slot_values_, slot_values_});
  status.Update(slot_read_[slot]->Record(stream));  // A failed `send` may have enqueued a reader.
  return status;
}

}  // namespace quire
