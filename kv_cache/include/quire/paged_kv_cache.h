// A paged KV cache with prefix sharing, for callers who have no cache of their own.
//
//   Admission admitted = *cache->Admit(prompt);
//   StepId step = *cache->BeginStep({{admitted.sequence, prompt.subspan(admitted.cached_tokens)}});
//   for (int layer = 0; layer < layers; ++layer) cache->Attend(step, layer, args[layer]);
//   cache->Commit(step);

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "quire/backend.h"
#include "quire/kv_cache_types.h"
#include "quire/sequence_stream.h"
#include "quire/types.h"

namespace quire {

// Device memory that one page of `group` takes, over all its layers.
size_t PageBytes(const LayerGroup& group);

// Sets every group's num_pages so that the pages take at most `bytes`; set the other options first.
// Groups get equal counts, since a prefix is found only where all of them still have it. Without
// share_prefixes, a windowed group beside a full one gets at most twice what it can hold.
// InvalidArgument if that leaves a group without a page.
absl::Status FitPages(size_t bytes, CacheOptions& options);

// Thread-safe. While an Attend runs on the host, only BeginStep, Attend, Synchronize and the bytes
// of exports and imports wait for it. A call that fails changes nothing, unless the device itself
// fails. Host arrays are copied before a call returns.
//
//   InvalidArgument     a bad value or one past a limit of CacheOptions; the message names it
//   NotFound            a handle that has ended, or never was
//   FailedPrecondition  a call out of turn, such as a second step on one sequence
//   ResourceExhausted   no room now in pages, quota, sequences or steps; free some and call again
//
// Device work is enqueued on the stream given and is not waited for. The cache orders its own work
// when the stream changes, so a stream must live until the next call that names another, or until
// the cache is destroyed. Calls cannot be captured in a graph.
class PagedKvCache {
 public:
  // Allocates the pages on the backend's device, and pins the host tier. `backend` must outlive
  // the cache.
  static absl::StatusOr<std::unique_ptr<PagedKvCache>> Create(AttentionBackend& backend,
                                                              CacheOptions options);

  PagedKvCache(const PagedKvCache&) = delete;
  PagedKvCache& operator=(const PagedKvCache&) = delete;
  ~PagedKvCache();  // Waits for the work that the cache enqueued.

  const CacheOptions& options() const;
  int32_t num_layers() const;  // One more than the highest layer of any group.
  // REQUIRES: `layer` is in a group.
  const AttentionConfig& layer_config(int32_t layer) const;

  // Starts a sequence that holds the longest cached prefix of `prompt`, which may be empty. Only
  // whole pages are found, and never the last token, whose output the caller needs. The rest of
  // the prompt is not remembered: pass it to BeginStep, whole or in chunks. Pages found in
  // the host tier take device pages now, or it is ResourceExhausted, and arrive during the step.
  absl::StatusOr<Admission> Admit(absl::Span<const TokenId> prompt,
                                  const AdmitOptions& options = {});

  // How many tokens Admit would find now, or 0 if it would refuse `content`. Holds and refreshes
  // nothing.
  int32_t Lookup(absl::Span<const TokenId> prompt, const PrefixScope& scope = {},
                 absl::Span<const Content> content = {}) const;

  // For when weights change: nothing computed so far is found again, nor anything that a sequence
  // now alive goes on to compute. With `tenant`, only that tenant's prefixes, whose pages then
  // count as cached until they are evicted.
  void DropPrefixes(std::optional<std::string_view> tenant = {});

  // Reserves pages for all of `entries` or none, evicting idle prefixes (least recently used and
  // tail first), and schedules the batch. There is at least one entry, each with at least one
  // token, and a sequence is in one open step at most. Steps may overlap and end in any order.
  absl::StatusOr<StepId> BeginStep(absl::Span<const StepEntry> entries, Stream stream = {});

  // Stores args.append in `layer` and attends. Tensors have one row per token, in the order of the
  // step's entries. Layers come in any order; one already written in this step may omit `append`,
  // which is also how a layer that borrows its keys attends.
  // Of args.cache only the FP8 scales are read.
  absl::Status Attend(StepId step, int32_t layer, const AttendArgs& args, Stream stream = {});

  // Ends a step whose layers have all been written. Entry i keeps its first keep_counts[i] tokens,
  // or all if keep_counts is empty. Only then do full pages become findable.
  //
  // The settings given to Attend (scale, soft cap, sinks, slopes and FP8 scales) enter the names of
  // those pages. FailedPrecondition if a sequence's first step continues found or imported tokens
  // under other settings than theirs: its outputs are wrong. Abort, and admit the prompt again.
  // To see such arrays on a GPU, the Commit of a sequence's first step waits for that step.
  absl::Status Commit(StepId step, absl::Span<const int32_t> keep_counts = {});

  // Commit for a step with tree masks. Entry i keeps the tokens whose indices are paths[i]: a root
  // and then a child of each in turn, or none. The path of an entry without a mask is 0, 1, 2, ...
  absl::Status CommitPaths(StepId step, absl::Span<const absl::Span<const int32_t>> paths);

  // Ends a step and leaves its sequences as they were before it.
  absl::Status Abort(StepId step);

  // A second sequence with the same tokens. They share every page, and whoever appends to a shared
  // partial page copies it first. Not during a step on `sequence`.
  absl::StatusOr<SequenceId> Fork(SequenceId sequence);

  // Keeps the first `length` tokens. Not during a step on `sequence`. FailedPrecondition, naming
  // the shortest possible length, if the window at `length` needs pages that were given up.
  absl::Status Truncate(SequenceId sequence, int32_t length);

  // Ends the handle at once. During a step, the pages return when that step ends.
  absl::Status Free(SequenceId sequence);

  // Committed tokens: those of an open step do not count.
  absl::StatusOr<int32_t> Length(SequenceId sequence) const;

  // The sequence as it is now, as a stream of bytes. Not during a step on `sequence`, but it may go
  // on, or be freed, while the stream is read. The result must not outlive the cache.
  absl::StatusOr<std::unique_ptr<SequenceExport>> Export(SequenceId sequence);

  // Starts to make a sequence from the bytes of an export, from a cache of the same layers and any
  // page size. The result must not outlive the cache.
  std::unique_ptr<SequenceImport> Import(const ImportOptions& options = {});

  // Waits for all the work that the cache has enqueued, the host tier's copies included.
  absl::Status Synchronize();

  CacheStats Stats() const;

 private:
  struct Impl;
  explicit PagedKvCache(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace quire
