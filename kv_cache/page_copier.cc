#include "kv_cache/page_copier.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "util/status_macros.h"

namespace quire {

absl::StatusOr<std::unique_ptr<PageCopier>> PageCopier::Create(Device& device,
                                                               const PageMemory& memory) {
  auto copier = absl::WrapUnique(new PageCopier(device, memory));
  QUIRE_ASSIGN_OR_RETURN(copier->save_stream_, device.CreateStream());
  QUIRE_ASSIGN_OR_RETURN(copier->load_stream_, device.CreateStream());
  QUIRE_ASSIGN_OR_RETURN(copier->handover_, device.CreateEvent());
  copier->loaded_.resize(memory.num_layers());
  for (std::unique_ptr<Event>& event : copier->loaded_) {
    QUIRE_ASSIGN_OR_RETURN(event, device.CreateEvent());
  }
  return copier;
}

// A device that cannot synchronise has failed, and runs nothing that could use the memory.
PageCopier::~PageCopier() {
  for (const OwnedStream* stream : {save_stream_.get(), load_stream_.get()}) {
    if (stream != nullptr) device_.Synchronize(stream->get()).IgnoreError();
  }
}

absl::Status PageCopier::Follow(Stream leader, Stream follower) {
  QUIRE_RETURN_IF_ERROR(handover_->Record(leader));
  return handover_->Block(follower);
}

absl::Status PageCopier::Submit(TierBatch batch, Stream compute) {
  {
    const std::lock_guard lock(progress_mutex_);
    submitted_ = batch.number;
    if (!batch.saves.empty()) saves_.push_back({batch.number, nullptr});
    if (!batch.loads.empty()) loads_.push_back({batch.number, nullptr});
  }
  if (!batch.saves.empty()) {
    unsent_saves_.push_back(std::move(batch.saves));
    QUIRE_RETURN_IF_ERROR(Follow(compute, save_stream_->get()));
  }
  if (batch.is_urgent) QUIRE_RETURN_IF_ERROR(SendSaves());
  if (batch.loads.empty()) return absl::OkStatus();
  Loads& loads = unsent_.emplace_back();
  loads.pages = std::move(batch.loads);
  loads.sent.resize(memory_.num_layers());
  for (int32_t layer = 0; layer < memory_.num_layers(); ++layer) {
    if (memory_.Holds(layer)) ++loads.layers_left;
  }
  return Follow(compute, load_stream_->get());
}

absl::Status PageCopier::SendSaves() {
  for (; !unsent_saves_.empty(); unsent_saves_.pop_front()) {
    transfers_.clear();
    for (const auto& [group, device, host] : unsent_saves_.front()) {
      for (const int32_t layer : memory_.LayersOf(group)) {
        transfers_.push_back({memory_.HostPiece(layer, host), memory_.DevicePiece(layer, device),
                              memory_.PieceBytes(layer)});
      }
    }
    QUIRE_RETURN_IF_ERROR(device_.CopyMany(transfers_, save_stream_->get()));
    QUIRE_RETURN_IF_ERROR(MarkEnd(saves_, save_stream_->get()));
  }
  return absl::OkStatus();
}

absl::Status PageCopier::SendLayer(int32_t layer) {
  if (!memory_.Holds(layer)) return absl::OkStatus();
  const Stream stream = load_stream_->get();
  // A batch at a time, since a later one may load into the same page.
  for (Loads& loads : unsent_) {
    if (loads.sent[layer]) continue;
    transfers_.clear();
    for (const auto& [group, device, host] : loads.pages) {
      if (group != memory_.GroupOf(layer)) continue;
      transfers_.push_back({memory_.DevicePiece(layer, device), memory_.HostPiece(layer, host),
                            memory_.PieceBytes(layer)});
    }
    QUIRE_RETURN_IF_ERROR(device_.CopyMany(transfers_, stream));
    QUIRE_RETURN_IF_ERROR(loaded_[layer]->Record(stream));
    loads.sent[layer] = true;
    --loads.layers_left;
  }
  for (; !unsent_.empty() && unsent_.front().layers_left == 0; unsent_.pop_front()) {
    QUIRE_RETURN_IF_ERROR(MarkEnd(loads_, stream));
  }
  return absl::OkStatus();
}

absl::Status PageCopier::SendAllLayers() {
  for (int32_t layer = 0; layer < memory_.num_layers() && !unsent_.empty(); ++layer) {
    QUIRE_RETURN_IF_ERROR(SendLayer(layer));
  }
  return absl::OkStatus();
}

absl::Status PageCopier::AwaitLayer(int32_t layer, Stream compute) {
  QUIRE_RETURN_IF_ERROR(SendLayer(layer));
  return loaded_[layer]->Block(compute);
}

absl::Status PageCopier::AwaitAllLayers(Stream compute) {
  QUIRE_RETURN_IF_ERROR(SendAllLayers());
  return Follow(load_stream_->get(), compute);
}

absl::StatusOr<Stream> PageCopier::SideStream(Stream compute) {
  QUIRE_RETURN_IF_ERROR(SendAllLayers());
  QUIRE_RETURN_IF_ERROR(Follow(compute, load_stream_->get()));
  return load_stream_->get();
}

absl::Status PageCopier::Synchronize() {
  QUIRE_RETURN_IF_ERROR(SendSaves());
  QUIRE_RETURN_IF_ERROR(SendAllLayers());
  QUIRE_RETURN_IF_ERROR(device_.Synchronize(load_stream_->get()));
  return device_.Synchronize(save_stream_->get());
}

absl::Status PageCopier::MarkEnd(std::deque<Unfinished>& batches, Stream stream) {
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<Event> end, device_.CreateEvent());
  QUIRE_RETURN_IF_ERROR(end->Record(stream));
  const std::lock_guard lock(progress_mutex_);
  std::ranges::find_if(batches, [](const Unfinished& each) { return each.end == nullptr; })->end =
      std::move(end);
  return absl::OkStatus();
}

// On a device that has failed nothing finishes, and other calls report why.
uint64_t PageCopier::LastFinished(std::deque<Unfinished>& batches) const {
  for (; !batches.empty(); batches.pop_front()) {
    const auto& [batch, end] = batches.front();
    if (end == nullptr || !end->Reached().value_or(false)) return batch - 1;
  }
  return submitted_;
}

TierProgress PageCopier::Progress() {
  const std::lock_guard lock(progress_mutex_);
  return {.saved = LastFinished(saves_), .loaded = LastFinished(loads_)};
}

}  // namespace quire
