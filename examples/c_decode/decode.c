// A continuous-batching decode loop over Quire's paged cache. Usage: decode [BACKEND]
//
// The model is one induction head, small enough to follow by hand. A character's key is the
// character before it and its value is itself, so a query finds where its own character stood
// earlier and predicts the one that came next.

#include <quire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DIM = 128, PAGE_SIZE = 16, REQUESTS = 2, NEW_TOKENS = 12, MAX_TOKENS = 128 };

typedef uint16_t bf16;
static const bf16 kOne = 0x3F80;

typedef struct request {
  quire_sequence sequence;
  int32_t tokens[MAX_TOKENS];
  int32_t prompt_length;
  int32_t length;
  int32_t stored;  // How many of the tokens are in the cache.
} request;

// One row for each token of a step.
typedef struct tensors {
  bf16 query[MAX_TOKENS][DIM];
  bf16 keys[MAX_TOKENS][DIM];
  bf16 values[MAX_TOKENS][DIM];
  bf16 output[MAX_TOKENS][DIM];
} tensors;

typedef struct engine {
  quire_backend* backend;
  quire_cache* cache;
  quire_buffer* host_memory;
  quire_buffer* device_memory;
} engine;

static quire_error error;

static void check(quire_status status) {
  if (status == QUIRE_OK) return;
  fprintf(stderr, "decode: %s\n", error.message);
  exit(EXIT_FAILURE);
}

static engine start_engine(const char* backend_name) {
  const quire_config config = {.struct_size = sizeof(config),
                               .query_heads = 1,
                               .kv_heads = 1,
                               .key_dim = DIM,
                               .query_type = QUIRE_BFLOAT16,
                               .page_size = PAGE_SIZE,
                               .causal = 1};
  const quire_cache_options options = {.struct_size = sizeof(options),
                                       .num_layers = 1,
                                       .max_sequences = REQUESTS,
                                       .max_sequence_length = MAX_TOKENS,
                                       .max_step_tokens = MAX_TOKENS,
                                       .max_bytes = 1 << 20,
                                       .share_prefixes = 1};
  engine e;
  check(quire_backend_create(backend_name, NULL, &e.backend, &error));
  check(quire_cache_create(e.backend, &options, &config, NULL, NULL, &e.cache, &error));
  check(quire_buffer_create_pinned(e.backend, sizeof(tensors), &e.host_memory, &error));
  check(quire_buffer_create(e.backend, sizeof(tensors), &e.device_memory, &error));
  return e;
}

static void stop_engine(const engine* e) {
  quire_cache_destroy(e->cache);
  quire_buffer_destroy(e->host_memory);
  quire_buffer_destroy(e->device_memory);
  quire_backend_destroy(e->backend);
}

static void admit(const engine* e, const char* prompt, request* r) {
  r->length = r->prompt_length = (int32_t)strlen(prompt);
  for (int i = 0; i < r->length; ++i) r->tokens[i] = (unsigned char)prompt[i];
  check(quire_cache_admit(e->cache, r->tokens, r->length, NULL, &r->sequence, &r->stored, &error));
  printf("%s: %d of %d tokens cached\n", prompt, r->stored, r->length);
}

static void retire(const engine* e, const request* r) {
  for (int i = 0; i < r->length; ++i) {
    printf("%s%c", i == r->prompt_length ? " -> " : "", r->tokens[i]);
  }
  printf("\n");
  check(quire_cache_free(e->cache, r->sequence, &error));
}

// Fills the host's output from its other tensors. A real model would loop over its layers here.
static void run_model(const engine* e, quire_step step) {
  tensors* host = quire_buffer_data(e->host_memory);
  tensors* device = quire_buffer_data(e->device_memory);
  const quire_attend_args args = {.struct_size = sizeof(args),
                                  .has_scale = 1,
                                  .scale = 20,  // A matching key takes nearly all the weight.
                                  .query = {device->query, DIM, DIM, 0},
                                  .new_keys = {device->keys, DIM, DIM, 0},
                                  .new_values = {device->values, DIM, DIM, 0},
                                  .output = {device->output, DIM, DIM, 0}};
  check(quire_copy(e->backend, device, host, sizeof(tensors), NULL, &error));
  check(quire_cache_attend(e->cache, step, /*layer=*/0, &args, NULL, NULL, &error));
  check(quire_copy(e->backend, host->output, device->output, sizeof(host->output), NULL, &error));
  check(quire_synchronize(e->backend, NULL, &error));
}

// Values of bf16 that are not negative sort as their bits do.
static int32_t likeliest_token(const bf16* output) {
  int32_t best = 0;
  for (int32_t token = 1; token < DIM; ++token) {
    if (output[token] > output[best]) best = token;
  }
  return best;
}

// Gives each request one more token. Prompts and decodes share the step.
static void run_step(const engine* e, request* requests, int count) {
  tensors* host = quire_buffer_data(e->host_memory);
  memset(host, 0, sizeof(*host));
  quire_sequence sequences[REQUESTS];
  int32_t token_counts[REQUESTS];
  int32_t tokens[MAX_TOKENS];
  for (int i = 0, row = 0; i < count; ++i) {
    const request* r = &requests[i];
    sequences[i] = r->sequence;
    token_counts[i] = r->length - r->stored;
    for (int position = r->stored; position < r->length; ++position, ++row) {
      tokens[row] = r->tokens[position];
      host->query[row][tokens[row]] = host->values[row][tokens[row]] = kOne;
      if (position > 0) host->keys[row][r->tokens[position - 1]] = kOne;
    }
  }

  quire_step step;
  check(quire_cache_begin_step(e->cache, sequences, token_counts, count, tokens, NULL, &step,
                               &error));
  run_model(e, step);
  check(quire_cache_commit(e->cache, step, NULL, 0, &error));

  for (int i = 0, end_row = 0; i < count; ++i) {
    request* r = &requests[i];
    end_row += token_counts[i];
    r->stored = r->length;
    r->tokens[r->length++] = likeliest_token(host->output[end_row - 1]);
  }
}

int main(int argc, char** argv) {
  static const char* const kPrompts[REQUESTS] = {"0123456789abcdefghijklmnopqrstuvwxyz 012",
                                                 "0123456789abcdefghijklmnopqrstuvwxyz klm"};
  const engine e = start_engine(argc > 1 ? argv[1] : "auto");

  // One request arrives at each step, so they also finish in order.
  request requests[REQUESTS];
  for (int admitted = 0, retired = 0; retired < REQUESTS;) {
    if (admitted < REQUESTS) {
      admit(&e, kPrompts[admitted], &requests[admitted]);
      ++admitted;
    }
    request* oldest = &requests[retired];
    run_step(&e, oldest, admitted - retired);
    if (oldest->length == oldest->prompt_length + NEW_TOKENS) {
      retire(&e, oldest);
      ++retired;
    }
  }
  stop_engine(&e);
  return EXIT_SUCCESS;
}
