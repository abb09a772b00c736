// Part of quire.h: a model's attention, from the fields of its config.json. Thread-safe.

#ifndef QUIRE_MODEL_H_
#define QUIRE_MODEL_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C.
#include <stddef.h>
#include <stdint.h>

#include "quire_attention.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct quire_model quire_model;

// One value of a config.json, which the caller has parsed. A nested name is joined with dots, and a
// list's items are numbered from 0: {"text_config.layer_types.3", "full_attention"}.
typedef struct quire_field {
  const char* name;
  const char* value;  // Null for JSON's null, and for an empty list or object.
} quire_field;

typedef struct quire_model_options {
  uint32_t struct_size;
  int32_t layers;           // Keeps the first so many. Default: all.
  int32_t tensor_parallel;  // Keeps one of so many ranks' share of the heads. Default: 1.
} quire_model_options;

// The attention of one layer. With query_heads 0 it has none, as a Mamba layer.
typedef struct quire_model_layer {
  uint32_t struct_size;
  int32_t query_heads;
  int32_t kv_heads;
  int32_t key_dim;
  int32_t value_dim;
  int32_t latent;
  int32_t window_left;  // -1 is unbounded. Every layer is causal.
  float scale;
  float soft_cap;  // 0 for none.
  int32_t has_sinks;
  int32_t keys_from;  // The layer that stores the keys which it reads: itself, or an earlier one.
  // If not 0, the query at p sees no key before p - p % chunk, and window_left is chunk - 1.
  int32_t chunk;
} quire_model_layer;

// `name` names the model, and the config in errors. With null `fields` it chooses a preset, such as
// "llama-3-8b". QUIRE_UNIMPLEMENTED for a family that Quire does not know. `options` may be null.
quire_status quire_model_create(const char* name, const quire_field* fields, size_t num_fields,
                                const quire_model_options* options, quire_model** model,
                                quire_error* error);
void quire_model_destroy(quire_model* model);

int32_t quire_model_num_layers(const quire_model* model);
quire_status quire_model_get_layer(const quire_model* model, int32_t index,
                                   quire_model_layer* layer, quire_error* error);
// The tokens that stand for images, video and audio. They last as long as the model.
const int32_t* quire_model_placeholder_ids(const quire_model* model, size_t* count);
// The shape, for people to read. It lasts as long as the model.
const char* quire_model_describe(const quire_model* model);

// Every model_type that quire_model_create takes, separated by spaces.
const char* quire_model_types(void);

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // QUIRE_MODEL_H_
