// A session's open export and open import.

#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/paged_kv_cache.h"
#include "quire/sequence_stream.h"
#include "quire/v1/attention.pb.h"

namespace quire {

// There is one of each at most, since an export's pages are outside the session's quota and each
// has buffers of its own. The destructor gives back their pages. Not thread-safe.
class Moves {
 public:
  // Both outlive it.
  Moves(PagedKvCache& cache, const v1::Limits& limits) : cache_(cache), limits_(limits) {}

  absl::Status BeginExport(uint64_t number, SequenceId sequence, v1::ExportSize& size);
  absl::Status ReadExport(uint64_t number, std::string& piece);
  absl::Status AbortExport(uint64_t number);

  // The server's max_import_bytes holds too.
  absl::Status BeginImport(uint64_t number, ImportOptions options);
  absl::Status WriteImport(uint64_t number, const std::string& data);
  // Hands the import over, to be finished or dropped.
  absl::StatusOr<std::unique_ptr<SequenceImport>> EndImport(uint64_t number);

  bool importing() const { return import_.stream != nullptr; }

 private:
  template <typename Stream>
  struct Slot {
    const char* kind = "";
    uint64_t number = 0;
    std::unique_ptr<Stream> stream = nullptr;

    absl::Status CheckFree() const;
    absl::Status CheckHolds(uint64_t wanted) const;
  };

  uint64_t piece_bytes() const;

  PagedKvCache& cache_;
  const v1::Limits& limits_;
  Slot<SequenceExport> export_ = {"export"};
  uint64_t unread_bytes_ = 0;
  Slot<SequenceImport> import_ = {"import"};
};

}  // namespace quire
