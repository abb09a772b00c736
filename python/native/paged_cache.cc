#include "python/native/paged_cache.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/native/from_python.h"
#include "python/native/interrupt.h"
#include "python/native/kv.h"
#include "python/native/translate.h"

namespace quire::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using Integers = std::vector<int32_t>;
using ContentRuns = std::vector<std::tuple<int32_t, int32_t, nb::bytes>>;
using SequenceAndLength = std::pair<quire_sequence, int32_t>;

// Any call may wait for another thread's attention or for the device, so none holds the GIL.
template <typename Function, typename... Values>
void Call(Function function, Values... values) {
  const nb::gil_scoped_release release;
  Check(function, values...);
}

// Views its arguments.
class Prompt {
 public:
  Prompt(const Integers& tokens, const std::string& salt, const ContentRuns& runs) {
    if (salt.find('\0') != std::string::npos) Refuse("salt holds a NUL character; remove it");
    for (const auto& [position, length, digest] : runs) {
      content_.push_back({position, length, digest.c_str(), digest.size()});
    }
    prompt_ = {sizeof(prompt_), tokens.data(),   tokens.size(),
               salt.c_str(),    content_.data(), content_.size()};
  }

  const quire_prompt* get() const { return &prompt_; }

 private:
  std::vector<quire_content> content_;
  quire_prompt prompt_ = {};
};

// The package uses an Export or an Import from one thread at a time.
class Export {
 public:
  Export(quire_cache* cache, quire_sequence sequence) {
    quire_export* out = nullptr;
    Call(quire_cache_export, cache, sequence, &out, &unread_);
    export_.reset(out);
  }

  uint64_t unread() const { return unread_; }

  nb::bytes Read(size_t most) {
    size_t count = std::min<uint64_t>(most, unread_);
    nb::bytes chunk(nullptr, count);  // Nobody else can see it yet, so it may be filled in place.
    Call(quire_export_read, export_.get(), const_cast<char*>(chunk.c_str()), count, &count);
    unread_ -= count;
    return chunk;
  }

 private:
  uint64_t unread_ = 0;
  std::unique_ptr<quire_export, decltype(&quire_export_destroy)> export_{nullptr,
                                                                         quire_export_destroy};
};

class Import {
 public:
  Import(quire_cache* cache, uint64_t max_bytes) {
    quire_import* in = nullptr;
    Call(quire_cache_import, cache, max_bytes, &in);
    import_.reset(in);
  }

  void Write(nb::handle chunk) {
    Py_buffer view;
    if (PyObject_GetBuffer(chunk.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&view, PyBuffer_Release);
    Call(quire_import_write, import_.get(), view.buf, static_cast<size_t>(view.len));
  }

  SequenceAndLength Finish() {
    SequenceAndLength made;
    Call(quire_import_finish, import_.get(), &made.first, &made.second);
    return made;
  }

  void Close() { import_.reset(); }

 private:
  std::unique_ptr<quire_import, decltype(&quire_import_destroy)> import_{nullptr,
                                                                         quire_import_destroy};
};

class Cache {
 public:
  Cache(nb::handle backend, int device, const nb::list& groups, const Integers& layer_groups,
        const std::optional<Integers>& num_pages, uint64_t max_bytes, uint64_t host_bytes,
        int32_t max_sequences, int32_t max_sequence_length, int32_t max_step_tokens,
        int32_t max_open_steps, bool share_prefixes, const Integers& placeholder_ids,
        const Integers& chunks)
      : place_{device}, layer_groups_(layer_groups) {
    for (const nb::handle group : groups) configs_.push_back(ReadConfig(group));
    if (num_pages && num_pages->size() != configs_.size()) {
      Refuse("num_pages has ", num_pages->size(), " counts, but the layers have ", configs_.size(),
             " different configs");
    }
    if (chunks.size() != configs_.size()) Refuse("chunks must have an entry for each group");
    const quire_cache_options options = {
        .struct_size = sizeof(options),
        .num_layers = static_cast<int32_t>(layer_groups.size()),
        .num_groups = static_cast<int32_t>(configs_.size()),
        .max_sequences = max_sequences,
        .max_sequence_length = max_sequence_length,
        .max_step_tokens = max_step_tokens,
        .max_open_steps = max_open_steps,
        .max_bytes = max_bytes,
        .host_bytes = host_bytes,
        .placeholder_ids = placeholder_ids.data(),
        .num_placeholder_ids = static_cast<int32_t>(placeholder_ids.size()),
        .share_prefixes = share_prefixes ? 1 : 0,
        .chunks = chunks.data()};
    quire_cache* cache = nullptr;
    Call(quire_cache_create, GetBackend(ReadBackend(backend), place_), &options, configs_.data(),
         num_pages ? num_pages->data() : nullptr, layer_groups.data(), &cache);
    cache_.reset(cache);
  }

  SequenceAndLength Admit(const Integers& tokens, const std::string& salt,
                          const ContentRuns& content) {
    SequenceAndLength admitted;
    Call(quire_cache_admit_prompt, get(), Prompt(tokens, salt, content).get(), &admitted.first,
         &admitted.second);
    return admitted;
  }

  int32_t Lookup(const Integers& tokens, const std::string& salt,
                 const ContentRuns& content) const {
    int32_t found = 0;
    Call(quire_cache_lookup, get(), Prompt(tokens, salt, content).get(), &found);
    return found;
  }

  void DropPrefixes() { Call(quire_cache_drop_prefixes, get()); }

  quire_step BeginStep(const std::vector<quire_sequence>& sequences, const Integers& counts,
                       const Integers& tokens, const std::vector<uint64_t>& tree_mask,
                       nb::handle stream) {
    if (counts.size() != sequences.size() ||
        std::accumulate(counts.begin(), counts.end(), int64_t{0}) != std::ssize(tokens) ||
        (!tree_mask.empty() && tree_mask.size() != tokens.size())) {
      Refuse("the step's token counts do not match its sequences and tokens");
    }
    quire_step step = 0;
    Call(quire_cache_begin_tree_step, get(), sequences.data(), counts.data(), sequences.size(),
         tokens.data(), tree_mask.empty() ? nullptr : tree_mask.data(),
         ReadStream(stream, nb::none(), place_), &step);
    return step;
  }

  void Attend(quire_step step, int32_t layer, int32_t num_sequences, int32_t num_tokens,
              const nb::dict& arrays, const nb::dict& numbers, nb::handle stream) {
    const PythonCall call(arrays, numbers, stream);
    call.arguments.RequirePlace(place_, "the cache");
    if (call.arguments.Get("q").rank != 3) {
      Refuse(ShapeOf{&call.arguments.Get("q")}, ", but must be [tokens, heads, dim]");
    }
    const quire_config& config = configs_.at(layer_groups_.at(layer));
    const quire_attend_args args = ToAttendArgs(
        call.arguments, config, {.num_sequences = num_sequences, .num_tokens = num_tokens});
    const quire_kv scales = ToKvScales(call.arguments, config);
    call.arguments.RefuseUnread();
    RunAt(place_,
          [&] { Check(quire_cache_attend, get(), step, layer, &args, &scales, call.stream); });
  }

  void Commit(quire_step step, const Integers& keep_counts) {
    Call(quire_cache_commit, get(), step, keep_counts.data(), keep_counts.size());
  }

  void CommitPaths(quire_step step, const std::vector<Integers>& paths) {
    Integers lengths;
    Integers joined;
    for (const Integers& path : paths) {
      lengths.push_back(static_cast<int32_t>(path.size()));
      joined.insert(joined.end(), path.begin(), path.end());
    }
    Call(quire_cache_commit_paths, get(), step, lengths.data(), lengths.size(), joined.data());
  }

  void Abort(quire_step step) { Call(quire_cache_abort, get(), step); }

  quire_sequence Fork(quire_sequence sequence) {
    quire_sequence fork = 0;
    Call(quire_cache_fork, get(), sequence, &fork);
    return fork;
  }

  void Truncate(quire_sequence sequence, int32_t length) {
    Call(quire_cache_truncate, get(), sequence, length);
  }

  void Free(quire_sequence sequence) { Call(quire_cache_free, get(), sequence); }

  int32_t Length(quire_sequence sequence) const {
    int32_t length = 0;
    Call(quire_cache_length, get(), sequence, &length);
    return length;
  }

  Export StartExport(quire_sequence sequence) { return {get(), sequence}; }
  Import StartImport(uint64_t max_bytes) { return {get(), max_bytes}; }

  // In the order of quire.CacheStats.
  std::vector<int64_t> Stats() const {
    quire_cache_stats stats = {.struct_size = sizeof(stats)};
    Call(quire_cache_get_stats, get(), &stats);
    return {stats.total_pages,       stats.pages_in_use,       stats.cached_pages,
            stats.free_pages,        stats.sequences,          stats.open_steps,
            stats.peak_pages_in_use, stats.admitted_tokens,    stats.cached_tokens,
            stats.evicted_pages,     stats.copied_pages,       stats.host_total_pages,
            stats.host_cached_pages, stats.host_tokens,        stats.saved_pages,
            stats.loaded_pages,      stats.host_evicted_pages, stats.unsaved_pages};
  }

 private:
  quire_cache* get() const { return cache_.get(); }

  Place place_;
  std::vector<quire_config> configs_;
  Integers layer_groups_;
  std::unique_ptr<quire_cache, decltype(&quire_cache_destroy)> cache_{nullptr, quire_cache_destroy};
};

}  // namespace

void BindPagedCache(nb::module_& module) {
  nb::class_<Export>(module, "Export")
      .def_prop_ro("unread", &Export::unread)
      .def("read", &Export::Read, "most"_a);
  nb::class_<Import>(module, "Import")
      .def("write", &Import::Write, "chunk"_a)
      .def("finish", &Import::Finish)
      .def("close", &Import::Close);
  nb::class_<Cache>(module, "Cache")
      .def(nb::init<nb::handle, int, const nb::list&, const Integers&,
                    const std::optional<Integers>&, uint64_t, uint64_t, int32_t, int32_t, int32_t,
                    int32_t, bool, const Integers&, const Integers&>(),
           "backend"_a, "device"_a, "groups"_a, "layer_groups"_a, "num_pages"_a.none(),
           "max_bytes"_a, "host_bytes"_a, "max_sequences"_a, "max_sequence_length"_a,
           "max_step_tokens"_a, "max_open_steps"_a, "share_prefixes"_a, "placeholder_ids"_a,
           "chunks"_a)
      .def("admit", &Cache::Admit, "prompt"_a, "salt"_a, "content"_a)
      .def("lookup", &Cache::Lookup, "prompt"_a, "salt"_a, "content"_a)
      .def("drop_prefixes", &Cache::DropPrefixes)
      .def("begin_step", &Cache::BeginStep, "sequences"_a, "counts"_a, "tokens"_a, "tree_mask"_a,
           "stream"_a.none())
      .def("attend", &Cache::Attend, "step"_a, "layer"_a, "num_sequences"_a, "num_tokens"_a,
           "arrays"_a, "numbers"_a, "stream"_a.none())
      .def("commit", &Cache::Commit, "step"_a, "keep_counts"_a)
      .def("commit_paths", &Cache::CommitPaths, "step"_a, "paths"_a)
      .def("abort", &Cache::Abort, "step"_a)
      .def("fork", &Cache::Fork, "sequence"_a)
      .def("truncate", &Cache::Truncate, "sequence"_a, "length"_a)
      .def("free", &Cache::Free, "sequence"_a)
      .def("length", &Cache::Length, "sequence"_a)
      .def("start_export", &Cache::StartExport, "sequence"_a)
      .def("start_import", &Cache::StartImport, "max_bytes"_a)
      .def("stats", &Cache::Stats);
}

}  // namespace quire::python
