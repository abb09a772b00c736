#include "python/native/paged_cache.h"

#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/native/from_python.h"
#include "python/native/translate.h"

namespace quire::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using Integers = std::vector<int32_t>;

class Cache {
 public:
  Cache(nb::handle backend, int device, const nb::list& groups, const Integers& layer_groups,
        const std::optional<Integers>& num_pages, uint64_t max_bytes, int32_t max_sequences,
        int32_t max_sequence_length, int32_t max_step_tokens, int32_t max_open_steps,
        bool share_prefixes)
      : place_{device}, layer_groups_(layer_groups) {
    for (const nb::handle group : groups) configs_.push_back(ReadConfig(group));
    if (num_pages && num_pages->size() != configs_.size()) {
      Refuse("num_pages has ", num_pages->size(), " counts, but the layers have ", configs_.size(),
             " different configs");
    }
    const quire_cache_options options = {.struct_size = sizeof(options),
                                         .num_layers = static_cast<int32_t>(layer_groups.size()),
                                         .num_groups = static_cast<int32_t>(configs_.size()),
                                         .max_sequences = max_sequences,
                                         .max_sequence_length = max_sequence_length,
                                         .max_step_tokens = max_step_tokens,
                                         .max_open_steps = max_open_steps,
                                         .no_prefix_sharing = share_prefixes ? 0 : 1,
                                         .max_bytes = max_bytes};
    quire_cache* cache = nullptr;
    Check(quire_cache_create, GetBackend(ReadBackend(backend), place_), &options, configs_.data(),
          num_pages ? num_pages->data() : nullptr, layer_groups.data(), &cache);
    cache_.reset(cache);
  }

  std::pair<quire_sequence, int32_t> Admit(const Integers& prompt, const std::string& salt) {
    if (salt.find('\0') != std::string::npos) Refuse("salt holds a NUL character; remove it");
    std::pair<quire_sequence, int32_t> admitted;
    Check(quire_cache_admit, get(), prompt.data(), prompt.size(), salt.c_str(), &admitted.first,
          &admitted.second);
    return admitted;
  }

  quire_step BeginStep(const std::vector<quire_sequence>& sequences, const Integers& counts,
                       const Integers& tokens, nb::handle stream) {
    if (counts.size() != sequences.size() ||
        std::accumulate(counts.begin(), counts.end(), int64_t{0}) != std::ssize(tokens)) {
      Refuse("the step's token counts do not match its sequences and tokens");
    }
    quire_step step = 0;
    Check(quire_cache_begin_step, get(), sequences.data(), counts.data(), sequences.size(),
          tokens.data(), ReadStream(stream, nb::none(), place_), &step);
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
    const ReleaseGilOnHost release(place_);
    Check(quire_cache_attend, get(), step, layer, &args, &scales, call.stream);
  }

  void Commit(quire_step step, const Integers& keep_counts) {
    Check(quire_cache_commit, get(), step, keep_counts.data(), keep_counts.size());
  }

  void Abort(quire_step step) { Check(quire_cache_abort, get(), step); }

  quire_sequence Fork(quire_sequence sequence) {
    quire_sequence fork = 0;
    Check(quire_cache_fork, get(), sequence, &fork);
    return fork;
  }

  void Truncate(quire_sequence sequence, int32_t length) {
    Check(quire_cache_truncate, get(), sequence, length);
  }

  void Free(quire_sequence sequence) { Check(quire_cache_free, get(), sequence); }

  int32_t Length(quire_sequence sequence) const {
    int32_t length = 0;
    Check(quire_cache_length, get(), sequence, &length);
    return length;
  }

  // In the order of quire.CacheStats.
  std::vector<int64_t> Stats() const {
    quire_cache_stats stats = {.struct_size = sizeof(stats)};
    Check(quire_cache_get_stats, get(), &stats);
    return {stats.total_pages,       stats.pages_in_use,    stats.cached_pages,
            stats.free_pages,        stats.sequences,       stats.open_steps,
            stats.peak_pages_in_use, stats.admitted_tokens, stats.cached_tokens,
            stats.evicted_pages,     stats.copied_pages};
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
  nb::class_<Cache>(module, "Cache")
      .def(nb::init<nb::handle, int, const nb::list&, const Integers&,
                    const std::optional<Integers>&, uint64_t, int32_t, int32_t, int32_t, int32_t,
                    bool>(),
           "backend"_a, "device"_a, "groups"_a, "layer_groups"_a, "num_pages"_a.none(),
           "max_bytes"_a, "max_sequences"_a, "max_sequence_length"_a, "max_step_tokens"_a,
           "max_open_steps"_a, "share_prefixes"_a)
      .def("admit", &Cache::Admit, "prompt"_a, "salt"_a)
      .def("begin_step", &Cache::BeginStep, "sequences"_a, "counts"_a, "tokens"_a,
           "stream"_a.none())
      .def("attend", &Cache::Attend, "step"_a, "layer"_a, "num_sequences"_a, "num_tokens"_a,
           "arrays"_a, "numbers"_a, "stream"_a.none())
      .def("commit", &Cache::Commit, "step"_a, "keep_counts"_a)
      .def("abort", &Cache::Abort, "step"_a)
      .def("fork", &Cache::Fork, "sequence"_a)
      .def("truncate", &Cache::Truncate, "sequence"_a, "length"_a)
      .def("free", &Cache::Free, "sequence"_a)
      .def("length", &Cache::Length, "sequence"_a)
      .def("stats", &Cache::Stats);
}

}  // namespace quire::python
