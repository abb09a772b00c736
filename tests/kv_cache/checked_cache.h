// A PagedKvCache whose every output is compared with a naive model.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "quire/paged_kv_cache.h"

namespace quire {

using Tokens = std::vector<TokenId>;
using Words = std::vector<uint64_t>;

// `count` tokens from `first` upwards.
Tokens Count(TokenId first, int count);

// One bf16 head of 64, which every backend takes. A window of -1 is a full group.
LayerGroup TestGroup(std::vector<int32_t> layers, int32_t pages, int32_t window_left = -1,
                     int32_t page_size = 4);
CacheOptions TestOptions(std::vector<LayerGroup> groups, int32_t host_pages = 0);

// A whole export, and an import of it. Both go in pieces that match no record's size.
std::string ReadAll(SequenceExport& out);
absl::StatusOr<Admission> WriteAll(SequenceImport& in, std::string_view bytes);

// The model is a list of tokens per sequence. A token's value depends on its layer, its salt and
// the whole prefix that it ends, and queries are 0, so an output is the mean of the visible values:
// a page that is stale, missing or another sequence's changes it. Wrong outputs fail the test.
class CheckedCache {
 public:
  struct Append {
    SequenceId sequence;
    Tokens tokens;
    Words tree_mask = {};
  };

  // What the model knows of a sequence.
  struct Sequence {
    std::string salt;
    Tokens tokens;
  };

  struct Exported {
    Sequence sequence;
    std::string bytes;
  };

  CheckedCache(AttentionBackend& backend, CacheOptions options, Stream stream = {});
  ~CheckedCache() { CheckOutputs(); }

  PagedKvCache* operator->() { return cache_.get(); }
  void UseStream(Stream stream) { stream_ = stream; }
  const Tokens& tokens(SequenceId sequence) const { return sequences_.at(sequence).tokens; }

  absl::StatusOr<Admission> Admit(const Tokens& prompt, const AdmitOptions& options = {});
  absl::StatusOr<SequenceId> Fork(SequenceId sequence);
  absl::Status Truncate(SequenceId sequence, int32_t length);
  absl::StatusOr<StepId> BeginStep(const std::vector<Append>& appends);
  void Attend(StepId step, int32_t layer);  // Does not wait for the device.
  void AttendAll(StepId step);
  absl::Status CommitPaths(StepId step, const std::vector<std::vector<int32_t>>& paths);
  absl::Status Commit(StepId step, const std::vector<int32_t>& keep_counts = {});
  absl::StatusOr<Exported> Export(SequenceId sequence);
  absl::StatusOr<SequenceId> Import(const Exported& exported, const ImportOptions& options = {});

  // BeginStep, Attend in every layer, and Commit.
  absl::Status Step(const std::vector<Append>& appends, const std::vector<int32_t>& keep = {});
  // Admit, and a Step for what was not cached. Both must succeed.
  SequenceId Prefill(const Tokens& prompt, const AdmitOptions& options = {});

  // Waits for the device and checks every Attend since the last time.
  void CheckOutputs();

 private:
  struct Call {
    std::string where;
    std::vector<float> expected;
    std::vector<uint16_t> host;  // Zeros, values and output.
    Buffer device;
  };

  Device& device_;
  Stream stream_;
  std::unique_ptr<PagedKvCache> cache_;
  std::map<SequenceId, Sequence> sequences_;
  std::map<StepId, std::vector<Append>> steps_;
  std::vector<Call> unchecked_;
};

}  // namespace quire
