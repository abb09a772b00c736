// Moves pages between the device and the host, beside the stream that computes.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kv_cache/page_memory.h"
#include "kv_cache/tiered_pool.h"
#include "quire/device.h"

namespace quire {

// Saves run on one stream of its own, and loads on another. Both follow the work that the computing
// stream had when they were submitted. Enqueueing many copies takes the host long, so it is done
// while the device is busy: loads a layer at a time, and saves, unless they are urgent, after a
// step's last layer.
//
// Only Progress is thread-safe.
class PageCopier {
 public:
  // Both arguments outlive the result.
  static absl::StatusOr<std::unique_ptr<PageCopier>> Create(Device& device,
                                                            const PageMemory& memory);
  PageCopier(const PageCopier&) = delete;
  PageCopier& operator=(const PageCopier&) = delete;
  ~PageCopier();

  absl::Status Submit(TierBatch batch, Stream compute);

  // Enqueues the submitted saves.
  absl::Status SendSaves();
  // Enqueues the submitted loads of one layer, which need not exist, or of all.
  absl::Status SendLayer(int32_t layer);
  absl::Status SendAllLayers();
  // Makes `compute` wait for the submitted loads of one layer, or of all.
  absl::Status AwaitLayer(int32_t layer, Stream compute);
  absl::Status AwaitAllLayers(Stream compute);

  // A stream for the caller's own copies, which follows every load and all that `compute` has now.
  absl::StatusOr<Stream> SideStream(Stream compute);

  absl::Status Synchronize();
  TierProgress Progress();

 private:
  struct Loads {
    std::vector<TierCopy> pages;
    std::vector<bool> sent;  // By layer.
    int32_t layers_left = 0;
  };

  struct Unfinished {
    uint64_t batch = 0;
    std::unique_ptr<Event> end;  // Null until all of the batch is enqueued.
  };

  PageCopier(Device& device, const PageMemory& memory) : device_(device), memory_(memory) {}

  absl::Status Follow(Stream leader, Stream follower);
  // Marks the end of the oldest of `batches` that has none.
  absl::Status MarkEnd(std::deque<Unfinished>& batches, Stream stream);
  uint64_t LastFinished(std::deque<Unfinished>& batches) const;

  Device& device_;
  const PageMemory& memory_;
  std::unique_ptr<OwnedStream> save_stream_;
  std::unique_ptr<OwnedStream> load_stream_;
  std::unique_ptr<Event> handover_;
  std::vector<std::unique_ptr<Event>> loaded_;  // By layer: the end of its latest loads.
  std::deque<std::vector<TierCopy>> unsent_saves_;
  std::deque<Loads> unsent_;
  std::vector<Device::Transfer> transfers_;  // Scratch.

  std::mutex progress_mutex_;  // Guards the rest.
  uint64_t submitted_ = 0;
  std::deque<Unfinished> saves_;
  std::deque<Unfinished> loads_;
};

}  // namespace quire
