// Quire's C interface: attention over a paged KV cache, on a CPU or a GPU.
//
// Errors. A call that can fail returns a quire_status and, unless `error` is null, explains a
// failure there. A refused call has enqueued nothing and leaves its results unwritten.
//
// Structs. Zero a struct, set its struct_size to its sizeof, then set what you need: zero is always
// the default. They grow only at the end, so a program runs with any later library. With an earlier
// one it runs until it sets a field that the library lacks, which gives QUIRE_UNIMPLEMENTED. The
// views without a struct_size never change.
//
// Memory. Pointers inside structs refer to memory of the backend's device, strides count elements,
// and the last axis of every tensor is contiguous. On a GPU, tensors and their strides are
// multiples of 16 bytes (8 for an FP8 cache). Everything else, the structs included, is host memory
// that is read before the call returns and not kept.
//
// Streams. `stream` is a cudaStream_t, where null is the default stream. Work is enqueued on it and
// not waited for. The host ignores it and finishes each call before returning.
//
// Handles may be destroyed in any order once the work that uses them has finished, and destroying
// null does nothing. No call depends on the calling thread or on its current device.

#ifndef QUIRE_H_
#define QUIRE_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C.
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors and versions ----

// The numbers are gRPC's.
typedef int32_t quire_status;
enum {
  QUIRE_OK = 0,
  QUIRE_INVALID_ARGUMENT = 3,     // The message names the field.
  QUIRE_NOT_FOUND = 5,            // An unknown backend, or a sequence or step that has ended.
  QUIRE_RESOURCE_EXHAUSTED = 8,   // No memory or pages now; free some and call again.
  QUIRE_FAILED_PRECONDITION = 9,  // A call out of turn.
  QUIRE_UNIMPLEMENTED = 12,       // This backend or library does not compute that.
  QUIRE_INTERNAL = 13,
  QUIRE_UNAVAILABLE = 14,  // The backend's device is absent.
  QUIRE_DATA_LOSS = 15     // The device has faulted and cannot be used again.
};

typedef struct quire_error {
  char message[1024];  // Always terminated.
} quire_error;

// The library's release, such as "0.1.0".
const char* quire_version(void);

// ---- Views ----

typedef int32_t quire_dtype;
enum { QUIRE_FLOAT16 = 1, QUIRE_BFLOAT16 = 2, QUIRE_FLOAT32 = 3, QUIRE_FLOAT8_E4M3 = 4 };

// An array of int32 or int64. Null `data` means none.
typedef struct quire_indices {
  const void* data;
  int64_t is_int64;
} quire_indices;

// A [tokens, heads, dim] tensor, or [tokens, heads] of float for an LSE. Token i of sequence s is
// at (q_offsets[s] + i) * token_stride or, if sequence_stride is not 0, at
// s * sequence_stride + i * token_stride. Inputs are never written.
typedef struct quire_rows {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
  int64_t sequence_stride;
} quire_rows;

// K or V of one layer: [pages, page_size, kv_heads, dim], or [tokens, kv_heads, dim] if ragged.
typedef struct quire_pages {
  void* data;  // Unused with QUIRE_POINTERS.
  int64_t page_stride;
  int64_t token_stride;
  int64_t head_stride;
} quire_pages;

// One float per KV head, or one for all with a head_stride of 0. Null `data` means 1.
typedef struct quire_scales {
  const float* data;
  int64_t head_stride;
} quire_scales;

// ---- Arguments ----

// How page j of sequence s is found, in quire_batch's terms. row(s) is rows[s], or s without them.
typedef int32_t quire_table_form;
enum {
  QUIRE_TABLE = 0,     // entries[row(s) * row_stride + j]
  QUIRE_CSR = 1,       // entries[offsets[s] + j]
  QUIRE_POINTERS = 2,  // key_pages and value_pages at [row(s) * row_stride + j]
  QUIRE_RAGGED = 3     // No pages: position j is token offsets[s] + j of K and V.
};

// Per model: a group of layers that share a shape and a mask.
typedef struct quire_config {
  uint32_t struct_size;
  int32_t query_heads;
  int32_t kv_heads;  // Query head h reads KV head h / (query_heads / kv_heads).
  int32_t key_dim;
  int32_t value_dim;       // Default: key_dim.
  int32_t latent;          // Absorbed MLA: a token's value is the first value_dim of its key.
  quire_dtype query_type;  // Required. Also of the output and of new keys and values.
  quire_dtype kv_type;     // Default: query_type.
  quire_table_form table_form;
  int32_t page_size;  // Tokens. Default: 16.
  // Query i sits at position p = i + kv_len - q_len and, if causal, sees only keys j <= p.
  int32_t causal;
  // With has_window it sees keys p - window_left ..= p + window_right, where -1 is unbounded.
  int32_t has_window;
  int32_t window_left;
  int32_t window_right;
  // A sequence's output has the same bits whatever else is in the batch.
  int32_t batch_invariant;
} quire_config;

// Per graph: the largest batch that a plan must take. Lengths on the device are clamped to it.
typedef struct quire_limits {
  uint32_t struct_size;
  int32_t max_sequences;
  int32_t max_tokens;     // Query tokens of all sequences together.
  int32_t max_query_len;  // Query tokens of one sequence.
  int32_t max_kv_len;
} quire_limits;

// Per step. The arrays stay valid and unchanged until the step's last attention has run.
typedef struct quire_batch {
  uint32_t struct_size;
  int32_t num_sequences;
  int32_t num_tokens;     // Rows of Q. Those of no sequence are neither read nor written.
  int32_t kv_len_offset;  // Added to each of kv_lens, for callers who count before appending.
  // [num_sequences + 1], ascending. Without it, each sequence has num_tokens / num_sequences.
  quire_indices q_offsets;
  quire_indices q_lens;  // Optional: only the first so many of a sequence's rows are queries.
  // Keys of each sequence, this step's included. Without it, a sequence fills its `offsets`.
  quire_indices kv_lens;
  quire_indices kv_starts;  // Optional: positions below it are left padding.

  quire_indices entries;
  const void* const* key_pages;
  const void* const* value_pages;  // Unused by a latent cache.
  int64_t row_stride;
  int32_t width;     // Entries in a row.
  int32_t num_rows;  // Bounds `rows`.
  quire_indices rows;
  quire_indices offsets;  // [num_sequences + 1], ascending.
  int64_t num_entries;    // QUIRE_CSR: the length of `entries`.
  // QUIRE_TABLE: a row has one entry per token, which is page * page_size + offset.
  int32_t holds_slots;

  // Decode context parallelism: this rank holds, packed in order, every position p with
  // (p / shard_interleave) % shard_world_size == shard_rank. The defaults are one rank and 1.
  int32_t shard_rank;
  int32_t shard_world_size;
  int32_t shard_interleave;
  quire_indices total_lens;  // With several ranks: each sequence's keys on all of them.

  // Optional [num_tokens]. Bit b of a token's word says whether it sees position
  // kv_len - q_len + b. For sequences of up to 64 queries.
  const uint64_t* tree_mask;
} quire_batch;

// Per layer: a cache that the caller owns.
typedef struct quire_kv {
  uint32_t struct_size;
  quire_pages keys;
  quire_pages values;      // Unused by a latent cache.
  int64_t num_pages;       // Bounds every page id. If ragged, the number of tokens.
  int64_t pointer_offset;  // QUIRE_POINTERS: bytes added to every page pointer.
  // FP8 only: a stored x means x * scale. A latent cache uses key_scales for both roles.
  quire_scales key_scales;
  quire_scales value_scales;
} quire_kv;

// Per layer. A score is scale * q.k, then soft-capped, then biased by ALiBi, then masked.
typedef struct quire_attend_args {
  uint32_t struct_size;
  float soft_cap;     // If positive, a score x becomes soft_cap * tanh(x / soft_cap).
  int32_t has_scale;  // Without it, 1 / sqrt(key_dim). A latent cache requires it.
  float scale;
  int32_t has_empty_lse;  // Without it, a row that sees nothing has an LSE of minus infinity.
  float empty_lse;
  quire_rows query;
  // Latent only, optional: elements value_dim onwards of each query. `query` then holds the rest.
  quire_rows query_rope;
  quire_rows output;
  quire_rows lse;      // Optional. Natural log; includes the sink.
  const float* sinks;  // Optional [query_heads]: one more logit, unscaled, of value 0.
  // Optional [query_heads], or one such row per sequence: adds -slope * |p - j|.
  const float* alibi_slopes;
  int64_t alibi_sequence_stride;
  // Optional, in the query's type: first written to each sequence's last q_len positions. No other
  // sequence of the batch may read a slot that is written this way; use quire_write_kv for those.
  quire_rows new_keys;
  quire_rows new_values;    // Unused by a latent cache.
  quire_rows new_key_rope;  // Is to new_keys as query_rope is to query.
} quire_attend_args;

// An FP8 cache stores x / scale, rounded to nearest even and saturated.
typedef struct quire_write_args {
  uint32_t struct_size;
  int32_t num_tokens;
  // page * page_size + offset of each token. A slot outside the cache, such as -1, is skipped.
  quire_indices slots;
  quire_rows keys;  // As new_keys, new_values and new_key_rope above, without sequence strides.
  quire_rows values;
  quire_rows key_rope;
} quire_write_args;

// Copies whole pages. No destination is also a source, and an id outside the cache is skipped.
typedef struct quire_copy_args {
  uint32_t struct_size;
  int32_t count;
  quire_indices sources;
  quire_indices destinations;
} quire_copy_args;

// Combines two results over disjoint keys; give a sink to one only. An LSE of either infinity means
// no keys. The result may overwrite either part. Sequence strides are 0.
typedef struct quire_merge_args {
  uint32_t struct_size;
  quire_dtype dtype;
  int32_t num_tokens;
  int32_t heads;
  int32_t dim;
  int32_t has_empty_lse;
  float empty_lse;
  quire_rows first_output;
  quire_rows first_lse;
  quire_rows second_output;
  quire_rows second_lse;
  quire_rows output;
  quire_rows lse;  // Optional.
} quire_merge_args;

// ---- Backends. Thread-safe. ----

typedef struct quire_backend quire_backend;

typedef struct quire_backend_options {
  uint32_t struct_size;
  int32_t device;     // Which GPU.
  int32_t threads;    // Host threads. Default: one for each core that the process may use.
  int32_t kv_splits;  // Parts to cut each sequence's keys into. Default: the backend chooses.
} quire_backend_options;

typedef struct quire_backend_info {
  uint32_t struct_size;
  int32_t is_cuda;
  int32_t device;
  int32_t compute_capability;  // 90 for Hopper; 0 on the host.
  const char* name;            // Both strings last as long as the backend.
  const char* device_name;
  uint64_t memory_bytes;
  // Successful calls of quire_plan_attend and quire_cache_attend. A graph counts when captured.
  uint64_t attend_calls;
} quire_backend_info;

// `name` is "cuda", "cpu", "reference", or "auto": "cuda" where a GPU answers and otherwise "cpu".
// `options` may be null.
quire_status quire_backend_create(const char* name, const quire_backend_options* options,
                                  quire_backend** backend, quire_error* error);
void quire_backend_destroy(quire_backend* backend);
quire_status quire_backend_get_info(const quire_backend* backend, quire_backend_info* info,
                                    quire_error* error);

// QUIRE_OK if the backend of that name computes `config`, else the reason. Touches no device, so it
// does not take "auto".
quire_status quire_supports(const char* name, const quire_config* config, quire_error* error);

// These three neither allocate nor wait, and can be captured in a graph.
quire_status quire_write_kv(quire_backend* backend, const quire_config* config,
                            const quire_write_args* args, const quire_kv* kv, void* stream,
                            quire_error* error);
quire_status quire_copy_pages(quire_backend* backend, const quire_config* config,
                              const quire_copy_args* args, const quire_kv* kv, void* stream,
                              quire_error* error);
quire_status quire_merge(quire_backend* backend, const quire_merge_args* args, void* stream,
                         quire_error* error);

// ---- Plans. One thread and one stream at a time. ----

typedef struct quire_plan quire_plan;

quire_status quire_workspace_bytes(const quire_backend* backend, const quire_config* config,
                                   const quire_limits* limits, size_t* bytes, quire_error* error);

// Fixes kernels, grids and addresses, and enqueues the set-up of `workspace`: device memory,
// aligned to 16 bytes, whose contents belong to the plan from now on.
quire_status quire_plan_create(quire_backend* backend, const quire_config* config,
                               const quire_limits* limits, void* workspace, size_t workspace_bytes,
                               void* stream, quire_plan** plan, quire_error* error);
void quire_plan_destroy(quire_plan* plan);

// Names the plan's kernels, for reports. Lasts as long as the plan.
const char* quire_plan_describe(quire_plan* plan);

// Once a step and once a layer. Neither allocates or waits, so both can be captured in a graph and
// replayed after the batch's arrays have been changed in place.
quire_status quire_plan_schedule(quire_plan* plan, const quire_batch* batch, void* stream,
                                 quire_error* error);
quire_status quire_plan_attend(quire_plan* plan, const quire_attend_args* args, const quire_kv* kv,
                               void* stream, quire_error* error);

// Checks the lengths and page ids of `batch` against the plan's limits and a cache of `num_pages`.
// On a GPU the calls above can only clamp them. Waits for `stream`.
quire_status quire_plan_validate(quire_plan* plan, const quire_batch* batch, int64_t num_pages,
                                 void* stream, quire_error* error);

// ---- A paged cache with prefix sharing, for callers who have none. Thread-safe. ----
//
// A call that fails changes nothing. The calls cannot be captured in a graph, and a stream must
// live until the next call that names another, or until the cache is destroyed.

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

// ---- The backend's device, for callers without a tensor library. Thread-safe. ----

typedef struct quire_buffer quire_buffer;
typedef struct quire_stream quire_stream;
typedef struct quire_event quire_event;
typedef struct quire_graph quire_graph;

// Uninitialised device memory aligned to 256 bytes, or host memory that is copied without blocking.
quire_status quire_buffer_create(quire_backend* backend, size_t bytes, quire_buffer** buffer,
                                 quire_error* error);
quire_status quire_buffer_create_pinned(quire_backend* backend, size_t bytes, quire_buffer** buffer,
                                        quire_error* error);
void* quire_buffer_data(const quire_buffer* buffer);
void quire_buffer_destroy(quire_buffer* buffer);

// Between any two of host and device memory, in stream order: unlike other host memory, both ends
// must stay valid until the stream has passed the copy.
quire_status quire_copy(quire_backend* backend, void* destination, const void* source, size_t bytes,
                        void* stream, quire_error* error);
quire_status quire_fill(quire_backend* backend, void* destination, uint8_t byte, size_t bytes,
                        void* stream, quire_error* error);
quire_status quire_synchronize(quire_backend* backend, void* stream, quire_error* error);

// A stream that does not synchronise with the default one. Its handle is what other calls take.
quire_status quire_stream_create(quire_backend* backend, quire_stream** stream, quire_error* error);
void* quire_stream_handle(const quire_stream* stream);
void quire_stream_destroy(quire_stream* stream);

// A point in a stream. One never recorded counts as reached.
quire_status quire_event_create(quire_backend* backend, quire_event** event, quire_error* error);
quire_status quire_event_record(quire_event* event, void* stream, quire_error* error);
quire_status quire_event_reached(const quire_event* event, int32_t* reached, quire_error* error);
quire_status quire_event_synchronize(const quire_event* event, quire_error* error);
// Makes later work on `stream` wait for the event, without blocking the caller.
quire_status quire_event_block(const quire_event* event, void* stream, quire_error* error);
// Both events have been reached.
quire_status quire_event_elapsed(const quire_event* start, const quire_event* end,
                                 double* microseconds, quire_error* error);
void quire_event_destroy(quire_event* event);

// Records, without running it, what `work` enqueues on `stream`, which is not the default one. The
// host has no graphs and calls `work` at each launch, so `context` must outlive the graph.
typedef quire_status (*quire_work)(void* context, quire_error* error);
quire_status quire_graph_capture(quire_backend* backend, quire_work work, void* context,
                                 void* stream, quire_graph** graph, quire_error* error);
quire_status quire_graph_launch(quire_graph* graph, void* stream, quire_error* error);
void quire_graph_destroy(quire_graph* graph);

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // QUIRE_H_
