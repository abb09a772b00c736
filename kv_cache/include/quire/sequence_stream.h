// A sequence on its way out of a PagedKvCache or into one, a piece at a time. Neither end holds
// more than a few MiB of it. docs/export-format.md describes the bytes.
//
//   auto out = *source->Export(sequence);
//   auto in = destination->Import();
//   while (size_t count = *out->Read(buffer)) in->Write(buffer.first(count));
//   Admission moved = *in->Finish();

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "quire/kv_cache_types.h"

namespace quire {

// Holds the sequence's pages until it is destroyed. One thread at a time.
class SequenceExport {
 public:
  virtual ~SequenceExport() = default;

  virtual uint64_t total_bytes() const = 0;

  // Fills `buffer`, which is host memory, with the next bytes, and returns how many. That is less
  // than its size only at the end. It waits for the device.
  virtual absl::StatusOr<size_t> Read(absl::Span<std::byte> buffer) = 0;
};

// Takes pages as their bytes arrive and pass their checksums. A failure, or destruction before
// Finish, gives them all back, and every later call repeats the failure. One thread at a time.
//
//   InvalidArgument     not an export; cut short; corrupted; of a later version, other layers or
//                       another adapter; longer than max_bytes or max_sequence_length
//   ResourceExhausted   no room now in pages, quota or sequences
class SequenceImport {
 public:
  virtual ~SequenceImport() = default;

  // The next bytes, in pieces of any size. They are copied before it returns.
  virtual absl::Status Write(absl::Span<const std::byte> bytes) = 0;

  // Makes the sequence, whose length is cached_tokens. Its full pages become findable.
  virtual absl::StatusOr<Admission> Finish() = 0;
};

}  // namespace quire
