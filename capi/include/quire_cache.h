// Part of quire.h: a paged cache with prefix sharing, for callers who have none. Thread-safe.
//
// A call that fails changes nothing. The calls cannot be captured in a graph, and a stream must
// live until the next call that names another, or until the cache is destroyed.

#ifndef QUIRE_CACHE_H_
#define QUIRE_CACHE_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C.
#include <stddef.h>
#include <stdint.h>

#include "quire_attention.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct quire_cache quire_cache;
typedef struct quire_export quire_export;
typedef struct quire_import quire_import;
// 0 is never valid, and a handle that has ended gives QUIRE_NOT_FOUND.
typedef uint64_t quire_sequence;
typedef uint64_t quire_step;

typedef struct quire_cache_options {
  uint32_t struct_size;
  int32_t num_layers;
  int32_t num_groups;           // Default: 1.
  int32_t max_sequences;        // Alive at once. Default: 1024.
  int32_t max_sequence_length;  // Default: 131072.
  int32_t max_step_tokens;      // Default: 16384.
  int32_t max_open_steps;       // Default: 256.
  int32_t no_prefix_sharing;    // Says what is so by default. It excludes share_prefixes.
  uint64_t max_bytes;           // Device memory for the pages, in place of page counts.
  uint64_t host_bytes;  // Pinned memory that keeps what the device evicts. Needs share_prefixes.
  // Ids that stand for an image or a sound. From the first one that no quire_content covers, a
  // sequence shares no page.
  const int32_t* placeholder_ids;
  int32_t num_placeholder_ids;
  int32_t share_prefixes;  // Says that the other token ids determine keys and values.
  const int32_t* chunks;   // Optional: each group's quire_model_layer.chunk. One excludes trees.
} quire_cache_options;

// What a run of placeholders stands for.
typedef struct quire_content {
  int32_t position;
  int32_t length;
  const void* digest;  // From 1 to 256 bytes that differ when the content does, such as a SHA-256.
  size_t digest_bytes;
} quire_content;

typedef struct quire_prompt {
  uint32_t struct_size;
  const int32_t* tokens;
  size_t num_tokens;
  const char* salt;              // May be null.
  const quire_content* content;  // In order of position, and disjoint.
  size_t num_content;
} quire_prompt;

// Page counts are summed over the groups, and in_use + cached + free == total.
typedef struct quire_cache_stats {
  uint32_t struct_size;
  int64_t total_pages;
  int64_t pages_in_use;
  int64_t cached_pages;  // Held by nobody, but findable as a prefix until the room is needed.
  int64_t free_pages;
  int64_t sequences;
  int64_t open_steps;
  // Since the cache was created.
  int64_t peak_pages_in_use;
  int64_t admitted_tokens;
  int64_t cached_tokens;
  int64_t evicted_pages;
  int64_t copied_pages;
  // The host tier: now, and then since the cache was created.
  int64_t host_total_pages;
  int64_t host_cached_pages;
  int64_t host_tokens;         // Of cached_tokens, those that only the tier made a hit.
  int64_t saved_pages;         // Copied to the host.
  int64_t loaded_pages;        // Copied back.
  int64_t host_evicted_pages;  // Pushed out of the tier.
  int64_t unsaved_pages;       // Of evicted_pages, those that no finished copy kept.
} quire_cache_stats;

// `configs` and `num_pages` have one element per group; the configs are causal, with QUIRE_TABLE
// and one page size. Give either `num_pages` or max_bytes. Layer i belongs to group
// layer_groups[i], or to group 0 if that is null; -1 is for a layer that stores no keys.
quire_status quire_cache_create(quire_backend* backend, const quire_cache_options* options,
                                const quire_config* configs, const int32_t* num_pages,
                                const int32_t* layer_groups, quire_cache** cache,
                                quire_error* error);
// Waits for the work that the cache enqueued. Its memory stays until its exports and imports go.
void quire_cache_destroy(quire_cache* cache);

// Starts a sequence that holds the first `cached_tokens` of `prompt`: its longest cached prefix, in
// whole pages and without the last token. Steps append the rest. Prefixes are shared only between
// sequences with the same `salt`, a string that may be null.
quire_status quire_cache_admit(quire_cache* cache, const int32_t* prompt, size_t prompt_len,
                               const char* salt, quire_sequence* sequence, int32_t* cached_tokens,
                               quire_error* error);
// The same, for a prompt that may have content.
quire_status quire_cache_admit_prompt(quire_cache* cache, const quire_prompt* prompt,
                                      quire_sequence* sequence, int32_t* cached_tokens,
                                      quire_error* error);
// How many tokens admission would find now. Holds and refreshes nothing.
quire_status quire_cache_lookup(const quire_cache* cache, const quire_prompt* prompt,
                                int32_t* cached_tokens, quire_error* error);
// For when weights change: nothing computed so far, or by a sequence now alive, is found again.
quire_status quire_cache_drop_prefixes(quire_cache* cache, quire_error* error);

// Reserves pages for all `num_sequences` or none. Sequence i appends the next token_counts[i] of
// `tokens`, at least one, each with a query. Steps over different sequences may overlap.
quire_status quire_cache_begin_step(quire_cache* cache, const quire_sequence* sequences,
                                    const int32_t* token_counts, size_t num_sequences,
                                    const int32_t* tokens, void* stream, quire_step* step,
                                    quire_error* error);
// The same for trees of drafts. `tree_mask` has a word for each of `tokens`, in which the bits of
// the token and of its ancestors, counted within its sequence, are set. A sequence whose first word
// is 0 has no tree. Beside a tree, no sequence has more than 64 tokens.
quire_status quire_cache_begin_tree_step(quire_cache* cache, const quire_sequence* sequences,
                                         const int32_t* token_counts, size_t num_sequences,
                                         const int32_t* tokens, const uint64_t* tree_mask,
                                         void* stream, quire_step* step, quire_error* error);

// Stores the new keys and values of `args` in `layer` and attends. Tensors have one row per token
// of the step. Of `kv`, which may be null, only the FP8 scales are read.
quire_status quire_cache_attend(quire_cache* cache, quire_step step, int32_t layer,
                                const quire_attend_args* args, const quire_kv* kv, void* stream,
                                quire_error* error);

// Ends a step whose layers have all been written. Its sequence i keeps the first keep_counts[i] of
// its new tokens, or all if `num_counts` is 0. QUIRE_FAILED_PRECONDITION if the step continues
// found or imported tokens under other scales, caps, sinks or slopes than theirs.
quire_status quire_cache_commit(quire_cache* cache, quire_step step, const int32_t* keep_counts,
                                size_t num_counts, quire_error* error);
// The same after trees. Sequence i keeps the next path_lengths[i] of `paths`, which index its new
// tokens: a root, and then a child of each in turn.
quire_status quire_cache_commit_paths(quire_cache* cache, quire_step step,
                                      const int32_t* path_lengths, size_t num_paths,
                                      const int32_t* paths, quire_error* error);
// Ends a step and leaves its sequences as they were before it.
quire_status quire_cache_abort(quire_cache* cache, quire_step step, quire_error* error);

// A second sequence with the same tokens, copied on write. Neither call is allowed during a step.
quire_status quire_cache_fork(quire_cache* cache, quire_sequence sequence, quire_sequence* fork,
                              quire_error* error);
quire_status quire_cache_truncate(quire_cache* cache, quire_sequence sequence, int32_t length,
                                  quire_error* error);
// During a step, the pages return when that step ends.
quire_status quire_cache_free(quire_cache* cache, quire_sequence sequence, quire_error* error);

// Committed tokens: those of an open step do not count.
quire_status quire_cache_length(const quire_cache* cache, quire_sequence sequence, int32_t* length,
                                quire_error* error);
quire_status quire_cache_get_stats(const quire_cache* cache, quire_cache_stats* stats,
                                   quire_error* error);

// The sequence as it is now, as `total_bytes` to read in pieces. Not during a step on it. The
// export holds the pages until it is destroyed. An export or import serves one thread at a time.
quire_status quire_cache_export(quire_cache* cache, quire_sequence sequence, quire_export** out,
                                uint64_t* total_bytes, quire_error* error);
// Fills host memory with the next `count` bytes, which is less than `capacity` only at the end.
quire_status quire_export_read(quire_export* out, void* buffer, size_t capacity, size_t* count,
                               quire_error* error);
void quire_export_destroy(quire_export* out);

// Makes a sequence from an export of the same layers and any page size, written in pieces of any
// size. One larger than `max_bytes`, unless that is 0, is refused unread. A failure, or destruction
// before the finish, gives back every page.
quire_status quire_cache_import(quire_cache* cache, uint64_t max_bytes, quire_import** in,
                                quire_error* error);
quire_status quire_import_write(quire_import* in, const void* bytes, size_t count,
                                quire_error* error);
quire_status quire_import_finish(quire_import* in, quire_sequence* sequence, int32_t* length,
                                 quire_error* error);
void quire_import_destroy(quire_import* in);

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // QUIRE_CACHE_H_
