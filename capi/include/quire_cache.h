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
  int32_t no_prefix_sharing;
  uint64_t max_bytes;  // Device memory for the pages, in place of page counts.
} quire_cache_options;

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
} quire_cache_stats;

// `configs` and `num_pages` have one element per group; the configs are causal, with QUIRE_TABLE
// and one page size. Give either `num_pages` or max_bytes. Layer i belongs to group
// layer_groups[i], or to group 0 if that is null.
quire_status quire_cache_create(quire_backend* backend, const quire_cache_options* options,
                                const quire_config* configs, const int32_t* num_pages,
                                const int32_t* layer_groups, quire_cache** cache,
                                quire_error* error);
void quire_cache_destroy(quire_cache* cache);  // Waits for the work that the cache enqueued.

// Starts a sequence that holds the first `cached_tokens` of `prompt`: its longest cached prefix, in
// whole pages and without the last token. Steps append the rest. Prefixes are shared only between
// sequences with the same `salt`, a string that may be null.
quire_status quire_cache_admit(quire_cache* cache, const int32_t* prompt, size_t prompt_len,
                               const char* salt, quire_sequence* sequence, int32_t* cached_tokens,
                               quire_error* error);

// Reserves pages for all `num_sequences` or none. Sequence i appends the next token_counts[i] of
// `tokens`, at least one, each with a query. Steps over different sequences may overlap.
quire_status quire_cache_begin_step(quire_cache* cache, const quire_sequence* sequences,
                                    const int32_t* token_counts, size_t num_sequences,
                                    const int32_t* tokens, void* stream, quire_step* step,
                                    quire_error* error);

// Stores the new keys and values of `args` in `layer` and attends. Tensors have one row per token
// of the step. Of `kv`, which may be null, only the FP8 scales are read.
quire_status quire_cache_attend(quire_cache* cache, quire_step step, int32_t layer,
                                const quire_attend_args* args, const quire_kv* kv, void* stream,
                                quire_error* error);

// Ends a step whose layers have all been written. Its sequence i keeps the first keep_counts[i] of
// its new tokens, or all if `num_counts` is 0.
quire_status quire_cache_commit(quire_cache* cache, quire_step step, const int32_t* keep_counts,
                                size_t num_counts, quire_error* error);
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

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // QUIRE_CACHE_H_
