// Part of quire.h: errors, backends, and attention over a cache that the caller owns.

#ifndef QUIRE_ATTENTION_H_
#define QUIRE_ATTENTION_H_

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
  QUIRE_CANCELLED = 1,            // See quire_run_interruptibly.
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

// How a latent cache of one KV head packs a token. A packed cache is [pages, page_size, 1, bytes]
// and holds its own scales. docs/sparse.md has the layouts.
typedef int32_t quire_kv_format;
enum {
  QUIRE_PLAIN = 0,       // Every element is a kv_type.
  QUIRE_LATENT_656 = 1,  // DeepSeek V3.2: key_dim 576 and value_dim 512.
  QUIRE_LATENT_584 = 2,  // DeepSeek V4: both dims 512.
  QUIRE_INDEX_132 = 3    // An indexer's keys, of dim 128. Its plan runs quire_plan_top_keys.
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
  quire_dtype kv_type;     // Default: query_type, or QUIRE_FLOAT8_E4M3 if packed.
  quire_table_form table_form;
  int32_t page_size;  // Tokens. Default: 16.
  // Query i sits at position p = i + kv_len - q_len and, if causal, sees only keys j <= p.
  int32_t causal;
  // With has_window it sees keys p - window_left ..= p + window_right, where -1 is unbounded.
  int32_t has_window;
  int32_t window_left;
  int32_t window_right;
  // A token's output has the same bits in any batch, wherever its sequence was cut into chunks.
  int32_t batch_invariant;

  quire_kv_format kv_format;
  // If not 0, a query attends only to the keys in its list of so many entries. An indexer's k.
  int32_t max_entries;
  int32_t span;  // Entry e names the keys e * span ..= e * span + span - 1. Default: 1.
  // Entries name slots of the cache, and not positions in the sequence. No mask hides those, and
  // the batch has no table or kv_lens.
  int32_t selects_slots;
  int32_t max_extra_entries;  // If not 0, a query also lists so many slots of a second cache.
} quire_config;

// Per graph: the largest batch that a plan must take.
typedef struct quire_limits {
  uint32_t struct_size;
  int32_t max_sequences;
  int32_t max_tokens;     // Query tokens of all sequences together.
  int32_t max_query_len;  // Query tokens of one sequence.
  int32_t max_kv_len;     // Only sizes the workspace: a longer sequence is computed in full.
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

  // Optional [num_tokens], both or neither: the first and the last key that each token sees, in
  // place of `causal` and the window. Neither decreases along a sequence.
  quire_indices first_keys;
  quire_indices last_keys;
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
  // Optional, in the query's type: first written to each sequence's last q_len positions. Every
  // sequence reads the cache as it is after all these writes.
  quire_rows new_keys;
  quire_rows new_values;    // Unused by a latent cache.
  quire_rows new_key_rope;  // Is to new_keys as query_rope is to query.

  // From here to lse_omits_sinks, only for a config with max_entries.
  // int32 [tokens, kv_heads, max_entries], where a head_stride of 0 gives all heads one list. A
  // negative entry, and a key outside the sequence or the cache, is skipped.
  quire_rows entries;
  quire_rows counts;      // Optional int32 [tokens, kv_heads]: only so many entries are read.
  quire_rows max_scores;  // Optional, laid out as an LSE: each row's largest score.
  // With max_extra_entries: slots of one key each in a second cache, under the same softmax. That
  // cache has the first one's shape, types and format, and is given as in quire_kv.
  quire_rows extra_entries;
  quire_rows extra_counts;
  quire_pages extra_keys;
  quire_pages extra_values;
  int64_t extra_num_pages;
  quire_scales extra_key_scales;
  quire_scales extra_value_scales;
  int32_t extra_page_size;  // Required, unless ragged.
  int32_t lse_omits_sinks;  // The output still includes them.

  // Optional, one positive value. `output` then holds x / scale in e4m3, rounded to nearest even
  // and saturated, so its strides count bytes. Not with max_entries or a packed kv_format.
  const float* output_scale;
} quire_attend_args;

// Per layer of an indexer. Of the keys j that a token's mask allows, it finds the max_entries with
// the largest sum over heads h of weights[h] * max(0, query[h] . key[j]).
typedef struct quire_top_keys_args {
  uint32_t struct_size;
  quire_rows query;    // e4m3. The config's query_type is only that of new keys.
  quire_rows weights;  // float [tokens, query_heads].
  // int32 [tokens, 1, max_entries]: ascending positions, and then -1. Ties go to the lower one.
  quire_rows entries;
} quire_top_keys_args;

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
  // Successful calls that attend, of plans and of caches. A graph counts when captured.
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

// Both, for a batch that serves a single layer. A small one is quicker this way. Schedule again
// before the next quire_plan_attend.
quire_status quire_plan_attend_once(quire_plan* plan, const quire_batch* batch,
                                    const quire_attend_args* args, const quire_kv* kv, void* stream,
                                    quire_error* error);

// In place of quire_plan_attend, if the plan's kv_format is QUIRE_INDEX_132.
quire_status quire_plan_top_keys(quire_plan* plan, const quire_top_keys_args* args,
                                 const quire_kv* kv, void* stream, quire_error* error);

// Checks the lengths and page ids of `batch` against the plan's limits and a cache of `num_pages`.
// Waits for `stream`. Without it, a GPU gives a bad sequence rows of NaN and appends nothing for
// it, and a later call on the same backend returns the error, once.
quire_status quire_plan_validate(quire_plan* plan, const quire_batch* batch, int64_t num_pages,
                                 void* stream, quire_error* error);

// ---- Interrupts ----

typedef quire_status (*quire_work)(void* context, quire_error* error);
typedef int32_t (*quire_poll)(void* context);

// Calls `work` and returns its status. Meanwhile, attention on the host that `work` calls from this
// thread asks `should_stop`, on this thread, every few milliseconds. Once the answer is not 0, that
// call soon gives QUIRE_CANCELLED. Its outputs are then unspecified, its new keys and values are
// stored whole, and its plan or step may be used again.
quire_status quire_run_interruptibly(quire_work work, quire_poll should_stop, void* context,
                                     quire_error* error);

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // QUIRE_ATTENTION_H_
