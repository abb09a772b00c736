// A program built against release_0_1/quire.h, which is that release's header and never changes.
// Each of its structs ends where readable memory does, so a library that touches one byte more
// than struct_size crashes it.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "release_0_1/quire.h"

enum { kDim = 8, kPageSize = 16 };

static quire_error error;

#define REQUIRE(condition)                                                       \
  do {                                                                           \
    if (!(condition)) {                                                          \
      fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, error.message); \
      exit(1);                                                                   \
    }                                                                            \
  } while (0)
#define CALL(function, ...) REQUIRE(function(__VA_ARGS__, &error) == QUIRE_OK)
#define NEW(Type, ...) \
  ((Type*)AtTheEdge(&(Type){.struct_size = sizeof(Type), __VA_ARGS__}, sizeof(Type)))

static void* AtTheEdge(const void* value, size_t bytes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(memory != MAP_FAILED && mprotect(memory + page, page, PROT_NONE) == 0);
  return memcpy(memory + page - bytes, value, bytes);
}

static quire_rows Rows(float* data) { return (quire_rows){data, kDim, kDim, 0}; }
static quire_pages Pages(float* data) { return (quire_pages){data, kPageSize * kDim, kDim, kDim}; }
static int IsNear(float value, float expected) {
  return value > expected - 1e-3F && value < expected + 1e-3F;
}

// Queries and keys are zero, so an output is the mean of the values that its query sees.
static float zeros[2 * kDim];
static float values[2 * kDim] = {[0] = 1, [kDim] = 3};
static const quire_config kOneHead = {.struct_size = sizeof(quire_config),
                                      .query_heads = 1,
                                      .kv_heads = 1,
                                      .key_dim = kDim,
                                      .query_type = QUIRE_FLOAT32,
                                      .causal = 1};

static void WriteCopyAndAttend(quire_backend* backend) {
  static float pools[2][2 * kPageSize * kDim];
  const int32_t numbers[] = {0, 1, 2};
  const quire_config* config = AtTheEdge(&kOneHead, sizeof(kOneHead));
  const quire_kv* kv =
      NEW(quire_kv, .keys = Pages(pools[0]), .values = Pages(pools[1]), .num_pages = 2);
  CALL(quire_write_kv, backend, config,
       NEW(quire_write_args, .num_tokens = 2, .slots = {numbers, 0}, .keys = Rows(zeros),
           .values = Rows(values)),
       kv, NULL);
  CALL(quire_copy_pages, backend, config,
       NEW(quire_copy_args, .count = 1, .sources = {numbers, 0}, .destinations = {numbers + 1, 0}),
       kv, NULL);

  const quire_limits* limits =
      NEW(quire_limits, .max_sequences = 1, .max_tokens = 1, .max_query_len = 1, .max_kv_len = 2);
  size_t bytes = 0;
  quire_buffer* workspace = NULL;
  quire_plan* plan = NULL;
  CALL(quire_workspace_bytes, backend, config, limits, &bytes);
  CALL(quire_buffer_create, backend, bytes + 1, &workspace);
  CALL(quire_plan_create, backend, config, limits, quire_buffer_data(workspace), bytes, NULL,
       &plan);
  const quire_batch* batch =
      NEW(quire_batch, .num_sequences = 1, .num_tokens = 1, .kv_lens = {numbers + 2, 0},
          .entries = {numbers + 1, 0}, .width = 1);
  float out[kDim] = {0};
  CALL(quire_plan_validate, plan, batch, 2, NULL);
  CALL(quire_plan_schedule, plan, batch, NULL);
  CALL(quire_plan_attend, plan, NEW(quire_attend_args, .query = Rows(zeros), .output = Rows(out)),
       kv, NULL);
  REQUIRE(IsNear(out[0], 2));
  quire_plan_destroy(plan);
  quire_buffer_destroy(workspace);
}

static void Merge(quire_backend* backend) {
  const quire_rows lse = {zeros, 1, 1, 0};
  float out[kDim] = {0};
  CALL(quire_merge, backend,
       NEW(quire_merge_args, .dtype = QUIRE_FLOAT32, .num_tokens = 1, .heads = 1, .dim = kDim,
           .first_output = Rows(values), .first_lse = lse, .second_output = Rows(values + kDim),
           .second_lse = lse, .output = Rows(out)),
       NULL);
  REQUIRE(IsNear(out[0], 2));
}

// The second config of the array has a window of one key, which shows if it is read where it lies.
static void UseACacheOfTwoGroups(quire_backend* backend) {
  quire_config configs[2] = {kOneHead, kOneHead};
  configs[1].has_window = 1;
  const int32_t num_pages[] = {3, 4};
  const int32_t numbers[] = {0, 1, 2};
  quire_cache* cache = NULL;
  CALL(quire_cache_create, backend, NEW(quire_cache_options, .num_layers = 2, .num_groups = 2),
       AtTheEdge(configs, sizeof(configs)), num_pages, numbers, &cache);
  quire_sequence sequence = 0;
  quire_step step = 0;
  int32_t cached = 0;
  CALL(quire_cache_admit, cache, numbers, 2, NULL, &sequence, &cached);
  CALL(quire_cache_begin_step, cache, &sequence, numbers + 2, 1, numbers, NULL, &step);
  for (int32_t layer = 0; layer < 2; ++layer) {
    float out[2 * kDim] = {0};
    CALL(quire_cache_attend, cache, step, layer,
         NEW(quire_attend_args, .query = Rows(zeros), .output = Rows(out), .new_keys = Rows(zeros),
             .new_values = Rows(values)),
         NULL, NULL);
    REQUIRE(IsNear(out[kDim], layer == 0 ? 2.0F : 3.0F));
  }
  CALL(quire_cache_commit, cache, step, NULL, 0);
  quire_cache_stats* stats = NEW(quire_cache_stats, .copied_pages = -1);
  CALL(quire_cache_get_stats, cache, stats);
  REQUIRE(stats->struct_size == sizeof(*stats) && stats->total_pages == 7 &&
          stats->copied_pages == 0);
  quire_cache_destroy(cache);
}

int main(void) {
  quire_backend* backend = NULL;
  CALL(quire_backend_create, "cpu", NEW(quire_backend_options, .threads = 1), &backend);
  WriteCopyAndAttend(backend);
  Merge(backend);
  UseACacheOfTwoGroups(backend);
  quire_backend_info* info = NEW(quire_backend_info, .attend_calls = 0);
  CALL(quire_backend_get_info, backend, info);
  REQUIRE(strcmp(info->name, "cpu") == 0 && info->attend_calls == 3);
  quire_backend_destroy(backend);
  return 0;
}
