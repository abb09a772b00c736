// One Session stream, with pipelining.
//
//   session->BeginStep(step, entries);                       // No call waits for its response,
//   for (int layer = 0; layer < layers; ++layer) tickets[layer] = session->Attend(step, layer, t);
//   session->Commit(step);
//   absl::StatusOr<v1::SessionResponse> last = session->Wait(tickets.back());  // only Wait
//   absl::Status first_failure = session->WaitAll();                           // and WaitAll do.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "quire/v1/attention.pb.h"

namespace quire {

// Stands for a response that has not been collected yet.
enum class Ticket : uint64_t {};

// A range of a registered region. `offset` is a multiple of 16.
struct Slice {
  uint64_t region = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
};

// A dense tensor: bytes on the host, which are copied before the call returns, or a slice.
struct TensorSource {
  absl::Span<const std::byte> bytes = {};
  std::optional<Slice> slice = {};
};

struct LayerTensors {
  TensorSource query = {};
  TensorSource key = {};    // Left empty for a layer that borrows keys.
  TensorSource value = {};  // Left empty for such a layer, and for a latent group.
  bool return_lse = false;
  // Without these, the results are in the response, as attended().output().data() and so on.
  std::optional<Slice> output = {};
  std::optional<Slice> lse = {};
};

struct SessionEntry {
  uint64_t sequence = 0;
  absl::Span<const int32_t> tokens = {};
  absl::Span<const uint64_t> tree_mask = {};
};

// The caller chooses the numbers that name sequences, steps and regions. A response is kept until
// Wait or WaitAll collects it. Destroying the session cancels it, and the server then frees all
// that it held. One thread at a time, except for Cancel.
class ClientSession {
 public:
  virtual ~ClientSession() = default;

  // Sends `request`, whose id it sets. It may block while the server is behind, and receives
  // responses meanwhile. A request above the server's message limit is not sent: its ticket gives
  // ResourceExhausted and the session goes on. Any other large one follows a Reserve.
  virtual Ticket Send(v1::SessionRequest request) = 0;

  // The response if the request succeeded, and otherwise its status or the stream's.
  virtual absl::StatusOr<v1::SessionResponse> Wait(Ticket ticket) = 0;

  // Collects and drops every outstanding response. Returns the earliest failure among them.
  virtual absl::Status WaitAll() = 0;

  // OK until the stream is seen to have ended. After that every request fails with this.
  virtual absl::Status stream_status() const = 0;

  // Ends the stream in good order. On success the server has freed what the session held.
  virtual absl::Status Close() = 0;

  // Ends the stream at once. Any thread may call it.
  virtual void Cancel() = 0;

  // Send, for each operation.
  Ticket Admit(uint64_t sequence, absl::Span<const int32_t> prompt, std::string_view salt = {},
               absl::Span<const v1::Content> content = {});
  Ticket Lookup(absl::Span<const int32_t> prompt, std::string_view salt = {},
                absl::Span<const v1::Content> content = {});
  Ticket GetLength(uint64_t sequence);
  Ticket DropPrefixes();
  Ticket BeginStep(uint64_t step, absl::Span<const SessionEntry> entries);
  Ticket Attend(uint64_t step, int32_t layer, const LayerTensors& tensors);
  Ticket Commit(uint64_t step, absl::Span<const int32_t> keep_counts = {});
  Ticket CommitPaths(uint64_t step, absl::Span<const absl::Span<const int32_t>> paths);
  Ticket Abort(uint64_t step);
  Ticket Fork(uint64_t parent, uint64_t child);
  Ticket Truncate(uint64_t sequence, int32_t length);
  Ticket Free(uint64_t sequence);
  Ticket ConfigureLayer(v1::ConfigureLayer parameters);  // Before the first Admit.
  Ticket RegisterSharedMemory(uint64_t region, std::string_view name, uint64_t size);
  // `handle` is what Device::Export gives for an allocation of at least `size` bytes.
  Ticket RegisterCudaIpc(uint64_t region, std::string_view handle, uint64_t size);
  Ticket UnregisterRegion(uint64_t region);
};

}  // namespace quire
