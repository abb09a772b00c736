// The C functions for PagedKvCache.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "capi/boundary.h"
#include "capi/convert.h"
#include "capi/structs.h"
#include "quire.h"
#include "quire/paged_kv_cache.h"
#include "util/status_macros.h"

namespace capi = quire::capi;
using capi::Call;
using capi::OrDefault;
using quire::SequenceId;
using quire::StepId;

struct quire_cache {
  std::shared_ptr<capi::SharedBackend> shared;
  std::unique_ptr<quire::PagedKvCache> cache;
};

namespace {

absl::Status CheckArray(const char* name, const void* array, size_t length) {
  if (array != nullptr || length == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is null, but its length is %d", name, length));
}

absl::StatusOr<std::vector<quire::LayerGroup>> ToGroups(const quire_cache_options& options,
                                                        const quire_config* configs,
                                                        const int32_t* num_pages,
                                                        const int32_t* layer_groups) {
  const int32_t num_groups = OrDefault(options.num_groups, 1);
  if (num_groups < 1 || options.num_layers < num_groups) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "options has num_layers %d and num_groups %d; give every group at least one layer",
        options.num_layers, num_groups));
  }
  std::vector<quire::LayerGroup> groups(num_groups);
  QUIRE_ASSIGN_OR_RETURN(const auto shapes, capi::ReadInputs("configs", configs, groups.size()));
  for (int32_t group = 0; group < num_groups; ++group) {
    QUIRE_ASSIGN_OR_RETURN(groups[group].config, capi::ToConfig(&shapes[group]));
    if (num_pages != nullptr) groups[group].num_pages = num_pages[group];
  }
  for (int32_t layer = 0; layer < options.num_layers; ++layer) {
    const int32_t group = layer_groups != nullptr ? layer_groups[layer] : 0;
    if (group < 0 || group >= num_groups) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "layer_groups[%d] is %d, but the groups are 0 to %d", layer, group, num_groups - 1));
    }
    groups[group].layers.push_back(layer);
  }
  return groups;
}

}  // namespace

quire_status quire_cache_create(quire_backend* backend, const quire_cache_options* options,
                                const quire_config* configs, const int32_t* num_pages,
                                const int32_t* layer_groups, quire_cache** cache,
                                quire_error* error) {
  const auto body = [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto given, capi::ReadInput("options", options));
    if ((num_pages != nullptr) == (given.max_bytes != 0)) {
      return absl::InvalidArgumentError("give one of num_pages and max_bytes, and not both");
    }
    quire::CacheOptions settings;
    QUIRE_ASSIGN_OR_RETURN(settings.groups, ToGroups(given, configs, num_pages, layer_groups));
    settings.max_sequences = OrDefault(given.max_sequences, settings.max_sequences);
    settings.max_sequence_length =
        OrDefault(given.max_sequence_length, settings.max_sequence_length);
    settings.max_step_tokens = OrDefault(given.max_step_tokens, settings.max_step_tokens);
    settings.max_open_steps = OrDefault(given.max_open_steps, settings.max_open_steps);
    settings.share_prefixes = given.no_prefix_sharing == 0;
    if (num_pages == nullptr) QUIRE_RETURN_IF_ERROR(quire::FitPages(given.max_bytes, settings));
    return capi::NewHandle(
        backend->shared,
        quire::PagedKvCache::Create(*backend->shared->backend, std::move(settings)), cache);
  };
  return Call(error,
              {{"backend", backend}, {"options", options}, {"configs", configs}, {"cache", cache}},
              body);
}

void quire_cache_destroy(quire_cache* cache) { delete cache; }

quire_status quire_cache_admit(quire_cache* cache, const int32_t* prompt, size_t prompt_len,
                               const char* salt, quire_sequence* sequence, int32_t* cached_tokens,
                               quire_error* error) {
  const auto body = [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("prompt", prompt, prompt_len));
    QUIRE_ASSIGN_OR_RETURN(const quire::Admission admission,
                           cache->cache->Admit({prompt, prompt_len},
                                               {.scope = {.salt = salt != nullptr ? salt : ""}}));
    *sequence = static_cast<quire_sequence>(admission.sequence);
    *cached_tokens = admission.cached_tokens;
    return absl::OkStatus();
  };
  return Call(error, {{"cache", cache}, {"sequence", sequence}, {"cached_tokens", cached_tokens}},
              body);
}

quire_status quire_cache_begin_step(quire_cache* cache, const quire_sequence* sequences,
                                    const int32_t* token_counts, size_t num_sequences,
                                    const int32_t* tokens, void* stream, quire_step* step,
                                    quire_error* error) {
  return Call(error, {{"cache", cache}, {"step", step}}, [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("sequences", sequences, num_sequences));
    QUIRE_RETURN_IF_ERROR(CheckArray("token_counts", token_counts, num_sequences));
    std::vector<quire::StepEntry> entries;
    const int32_t* next_token = tokens;
    for (size_t i = 0; i < num_sequences; ++i) {
      if (token_counts[i] < 1) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "token_counts[%d] is %d; give each sequence of a step at least one token", i,
            token_counts[i]));
      }
      const auto count = static_cast<size_t>(token_counts[i]);
      QUIRE_RETURN_IF_ERROR(CheckArray("tokens", tokens, count));
      entries.push_back({.sequence = SequenceId{sequences[i]}, .tokens = {next_token, count}});
      next_token += count;
    }
    QUIRE_ASSIGN_OR_RETURN(const StepId id, cache->cache->BeginStep(entries, {stream}));
    *step = static_cast<quire_step>(id);
    return absl::OkStatus();
  });
}

quire_status quire_cache_attend(quire_cache* cache, quire_step step, int32_t layer,
                                const quire_attend_args* args, const quire_kv* kv, void* stream,
                                quire_error* error) {
  return Call(error, {{"cache", cache}, {"args", args}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto attend, capi::ToAttendArgs(args, kv));
    QUIRE_RETURN_IF_ERROR(cache->cache->Attend(StepId{step}, layer, attend, {stream}));
    ++cache->shared->attend_calls;
    return absl::OkStatus();
  });
}

quire_status quire_cache_commit(quire_cache* cache, quire_step step, const int32_t* keep_counts,
                                size_t num_counts, quire_error* error) {
  return Call(error, {{"cache", cache}}, [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("keep_counts", keep_counts, num_counts));
    return cache->cache->Commit(StepId{step}, {keep_counts, num_counts});
  });
}

quire_status quire_cache_abort(quire_cache* cache, quire_step step, quire_error* error) {
  return Call(error, {{"cache", cache}}, [&] { return cache->cache->Abort(StepId{step}); });
}

quire_status quire_cache_fork(quire_cache* cache, quire_sequence sequence, quire_sequence* fork,
                              quire_error* error) {
  return Call(error, {{"cache", cache}, {"fork", fork}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const SequenceId id, cache->cache->Fork(SequenceId{sequence}));
    *fork = static_cast<quire_sequence>(id);
    return absl::OkStatus();
  });
}

quire_status quire_cache_truncate(quire_cache* cache, quire_sequence sequence, int32_t length,
                                  quire_error* error) {
  return Call(error, {{"cache", cache}},
              [&] { return cache->cache->Truncate(SequenceId{sequence}, length); });
}

quire_status quire_cache_free(quire_cache* cache, quire_sequence sequence, quire_error* error) {
  return Call(error, {{"cache", cache}}, [&] { return cache->cache->Free(SequenceId{sequence}); });
}

quire_status quire_cache_length(const quire_cache* cache, quire_sequence sequence, int32_t* length,
                                quire_error* error) {
  return Call(error, {{"cache", cache}, {"length", length}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(*length, cache->cache->Length(SequenceId{sequence}));
    return absl::OkStatus();
  });
}

quire_status quire_cache_get_stats(const quire_cache* cache, quire_cache_stats* stats,
                                   quire_error* error) {
  return Call(error, {{"cache", cache}, {"stats", stats}}, [&] {
    const quire::CacheStats now = cache->cache->Stats();
    return capi::WriteOutput("stats",
                             {.total_pages = now.pages.total,
                              .pages_in_use = now.pages.in_use,
                              .cached_pages = now.pages.cached,
                              .free_pages = now.pages.free,
                              .sequences = now.sequences,
                              .open_steps = now.open_steps,
                              .peak_pages_in_use = now.peak_pages_in_use,
                              .admitted_tokens = now.admitted_tokens,
                              .cached_tokens = now.cached_tokens,
                              .evicted_pages = now.evicted_pages,
                              .copied_pages = now.copied_pages},
                             stats);
  });
}
