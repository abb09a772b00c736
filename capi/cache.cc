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
#include "kv_cache/page_namer.h"
#include "quire.h"
#include "quire/paged_kv_cache.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace capi = quire::capi;
using capi::Call;
using capi::OrDefault;
using quire::SequenceId;
using quire::StepId;

struct quire_cache {
  std::shared_ptr<capi::SharedBackend> shared;
  std::shared_ptr<quire::PagedKvCache> cache;
};

struct quire_export {
  quire_cache owner;
  std::unique_ptr<quire::SequenceExport> stream;
};

struct quire_import {
  quire_cache owner;
  std::unique_ptr<quire::SequenceImport> stream;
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
    if (options.chunks != nullptr) groups[group].chunk = options.chunks[group];
  }
  for (int32_t layer = 0; layer < options.num_layers; ++layer) {
    const int32_t group = layer_groups != nullptr ? layer_groups[layer] : 0;
    if (group == -1) continue;
    if (group < 0 || group >= num_groups) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "layer_groups[%d] is %d, but the groups are 0 to %d", layer, group, num_groups - 1));
    }
    groups[group].layers.push_back(layer);
  }
  return groups;
}

absl::Status SetSharing(const quire_cache_options& given, quire::CacheOptions& options) {
  if (given.share_prefixes != 0 && given.no_prefix_sharing != 0) {
    return quire::InvalidArgument("options has both share_prefixes and no_prefix_sharing; set one");
  }
  if (given.num_placeholder_ids < 0) {
    return quire::InvalidArgument("num_placeholder_ids is %d, but must be at least 0",
                                  given.num_placeholder_ids);
  }
  QUIRE_RETURN_IF_ERROR(
      CheckArray("placeholder_ids", given.placeholder_ids, given.num_placeholder_ids));
  options.share_prefixes = given.share_prefixes != 0;
  options.placeholder_ids.assign(given.placeholder_ids,
                                 given.placeholder_ids + given.num_placeholder_ids);
  options.host_bytes = given.host_bytes;
  return absl::OkStatus();
}

struct Prompt {
  absl::Span<const quire::TokenId> tokens;
  quire::PrefixScope scope;
  std::vector<quire::Content> content = {};
};

absl::StatusOr<Prompt> ToPrompt(const quire_prompt* prompt) {
  QUIRE_ASSIGN_OR_RETURN(const auto given, capi::ReadInput("prompt", prompt));
  QUIRE_RETURN_IF_ERROR(CheckArray("prompt", given.tokens, given.num_tokens));
  QUIRE_RETURN_IF_ERROR(CheckArray("content", given.content, given.num_content));
  Prompt result = {.tokens = {given.tokens, given.num_tokens},
                   .scope = {.salt = given.salt != nullptr ? given.salt : ""}};
  for (const quire_content& item : absl::MakeSpan(given.content, given.num_content)) {
    QUIRE_RETURN_IF_ERROR(CheckArray("digest", item.digest, item.digest_bytes));
    result.content.push_back(
        {item.position, item.length, {static_cast<const char*>(item.digest), item.digest_bytes}});
  }
  return result;
}

absl::Status Give(const absl::StatusOr<quire::Admission>& admission, quire_sequence* sequence,
                  int32_t* length) {
  if (!admission.ok()) return admission.status();
  *sequence = static_cast<quire_sequence>(admission->sequence);
  *length = admission->cached_tokens;
  return absl::OkStatus();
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
    QUIRE_RETURN_IF_ERROR(SetSharing(given, settings));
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
  const quire_prompt plain = {
      .struct_size = sizeof(plain), .tokens = prompt, .num_tokens = prompt_len, .salt = salt};
  return quire_cache_admit_prompt(cache, &plain, sequence, cached_tokens, error);
}

quire_status quire_cache_admit_prompt(quire_cache* cache, const quire_prompt* prompt,
                                      quire_sequence* sequence, int32_t* cached_tokens,
                                      quire_error* error) {
  const auto body = [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const Prompt given, ToPrompt(prompt));
    return Give(cache->cache->Admit(given.tokens, {.scope = given.scope, .content = given.content}),
                sequence, cached_tokens);
  };
  return Call(error, {{"cache", cache}, {"sequence", sequence}, {"cached_tokens", cached_tokens}},
              body);
}

quire_status quire_cache_lookup(const quire_cache* cache, const quire_prompt* prompt,
                                int32_t* cached_tokens, quire_error* error) {
  return Call(error, {{"cache", cache}, {"cached_tokens", cached_tokens}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const Prompt given, ToPrompt(prompt));
    QUIRE_RETURN_IF_ERROR(
        quire::ValidateContent(given.content, cache->cache->options().max_sequence_length));
    *cached_tokens = cache->cache->Lookup(given.tokens, given.scope, given.content);
    return absl::OkStatus();
  });
}

quire_status quire_cache_drop_prefixes(quire_cache* cache, quire_error* error) {
  return Call(error, {{"cache", cache}}, [&] {
    cache->cache->DropPrefixes();
    return absl::OkStatus();
  });
}

quire_status quire_cache_begin_step(quire_cache* cache, const quire_sequence* sequences,
                                    const int32_t* token_counts, size_t num_sequences,
                                    const int32_t* tokens, void* stream, quire_step* step,
                                    quire_error* error) {
  return quire_cache_begin_tree_step(cache, sequences, token_counts, num_sequences, tokens, nullptr,
                                     stream, step, error);
}

quire_status quire_cache_begin_tree_step(quire_cache* cache, const quire_sequence* sequences,
                                         const int32_t* token_counts, size_t num_sequences,
                                         const int32_t* tokens, const uint64_t* tree_mask,
                                         void* stream, quire_step* step, quire_error* error) {
  return Call(error, {{"cache", cache}, {"step", step}}, [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("sequences", sequences, num_sequences));
    QUIRE_RETURN_IF_ERROR(CheckArray("token_counts", token_counts, num_sequences));
    std::vector<quire::StepEntry> entries;
    size_t first = 0;
    for (size_t i = 0; i < num_sequences; ++i) {
      if (token_counts[i] < 1) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "token_counts[%d] is %d; give each sequence of a step at least one token", i,
            token_counts[i]));
      }
      const auto count = static_cast<size_t>(token_counts[i]);
      QUIRE_RETURN_IF_ERROR(CheckArray("tokens", tokens, count));
      entries.push_back({.sequence = SequenceId{sequences[i]}, .tokens = {tokens + first, count}});
      if (tree_mask != nullptr && tree_mask[first] != 0) {
        entries.back().tree_mask = {tree_mask + first, count};
      }
      first += count;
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

quire_status quire_cache_commit_paths(quire_cache* cache, quire_step step,
                                      const int32_t* path_lengths, size_t num_paths,
                                      const int32_t* paths, quire_error* error) {
  return Call(error, {{"cache", cache}}, [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("path_lengths", path_lengths, num_paths));
    std::vector<absl::Span<const int32_t>> each;
    const int32_t* next = paths;
    for (const int32_t length : absl::MakeSpan(path_lengths, num_paths)) {
      if (length < 0) {
        return quire::InvalidArgument("path_lengths[%d] is %d, but must be at least 0", each.size(),
                                      length);
      }
      QUIRE_RETURN_IF_ERROR(CheckArray("paths", paths, length));
      each.emplace_back(next, length);
      next += length;
    }
    return cache->cache->CommitPaths(StepId{step}, each);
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
                              .copied_pages = now.copied_pages,
                              .host_total_pages = now.host_pages.total,
                              .host_cached_pages = now.host_pages.cached,
                              .host_tokens = now.host_tokens,
                              .saved_pages = now.saved_pages,
                              .loaded_pages = now.loaded_pages,
                              .host_evicted_pages = now.host_evicted_pages,
                              .unsaved_pages = now.unsaved_pages},
                             stats);
  });
}

quire_status quire_cache_export(quire_cache* cache, quire_sequence sequence, quire_export** out,
                                uint64_t* total_bytes, quire_error* error) {
  const auto body = [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(auto stream, cache->cache->Export(SequenceId{sequence}));
    *total_bytes = stream->total_bytes();
    *out = new quire_export{*cache, std::move(stream)};
    return absl::OkStatus();
  };
  return Call(error, {{"cache", cache}, {"out", out}, {"total_bytes", total_bytes}}, body);
}

quire_status quire_export_read(quire_export* out, void* buffer, size_t capacity, size_t* count,
                               quire_error* error) {
  return Call(error, {{"out", out}, {"count", count}}, [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("buffer", buffer, capacity));
    QUIRE_ASSIGN_OR_RETURN(*count, out->stream->Read({static_cast<std::byte*>(buffer), capacity}));
    return absl::OkStatus();
  });
}

void quire_export_destroy(quire_export* out) { delete out; }

quire_status quire_cache_import(quire_cache* cache, uint64_t max_bytes, quire_import** in,
                                quire_error* error) {
  return Call(error, {{"cache", cache}, {"in", in}}, [&] {
    quire::ImportOptions options;
    if (max_bytes != 0) options.max_bytes = max_bytes;
    *in = new quire_import{*cache, cache->cache->Import(options)};
    return absl::OkStatus();
  });
}

quire_status quire_import_write(quire_import* in, const void* bytes, size_t count,
                                quire_error* error) {
  return Call(error, {{"in", in}}, [&]() -> absl::Status {
    QUIRE_RETURN_IF_ERROR(CheckArray("bytes", bytes, count));
    return in->stream->Write({static_cast<const std::byte*>(bytes), count});
  });
}

quire_status quire_import_finish(quire_import* in, quire_sequence* sequence, int32_t* length,
                                 quire_error* error) {
  return Call(error, {{"in", in}, {"sequence", sequence}, {"length", length}},
              [&] { return Give(in->stream->Finish(), sequence, length); });
}

void quire_import_destroy(quire_import* in) { delete in; }
