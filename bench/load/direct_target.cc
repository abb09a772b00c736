#include "bench/load/direct_target.h"

#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "backend/kv_format.h"
#include "bench/load/step_tensors.h"
#include "quire/paged_kv_cache.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

// What every connection uses. Its clients share one stream, as a server's sessions do.
struct Shared {
  StandInModel model;
  std::unique_ptr<AttentionBackend> backend;
  std::unique_ptr<OwnedStream> stream = {};
  Buffer weights = {};                  // The two FP8 scales, then each layer's sinks.
  std::vector<AttendArgs> layers = {};  // Without their tensors.
  std::unique_ptr<PagedKvCache> cache = {};
};

absl::Status ConfigureLayers(Shared& shared) {
  const StandInModel& model = shared.model;
  std::vector<float> weights = {StandInModel::kKeyScale, StandInModel::kValueScale};
  shared.layers.resize(model.shape().num_layers());
  std::vector<size_t> sink_offsets(shared.layers.size());
  for (const int32_t layer : model.layers()) {
    sink_offsets[layer] = weights.size();
    for (const float sink : model.Sinks(layer)) weights.push_back(sink);
  }
  Device& device = shared.backend->device();
  const size_t bytes = weights.size() * sizeof(float);
  QUIRE_ASSIGN_OR_RETURN(shared.weights, device.Allocate(bytes));
  QUIRE_RETURN_IF_ERROR(
      device.Copy(shared.weights.get(), weights.data(), bytes, shared.stream->get()));

  const auto* uploaded = reinterpret_cast<const float*>(shared.weights.get());
  for (const int32_t layer : model.layers()) {
    const ModelGroup& group = model.GroupOf(layer);
    AttendArgs args = {.scale = group.scale, .soft_cap = group.soft_cap};
    if (group.has_sinks) args.sinks = uploaded + sink_offsets[layer];
    if (FormatOf(group.config).takes_scales()) {
      args.cache.key_scales = {uploaded};
      if (!group.config.latent) args.cache.value_scales = {uploaded + 1};
    }
    shared.layers[layer] = args;
  }
  return device.Synchronize(shared.stream->get());
}

class DirectConnection final : public Connection {
 public:
  DirectConnection(Shared& shared, int32_t step_tokens)
      : shared_(shared),
        cache_(*shared.cache),
        stream_(shared.stream->get()),
        tensors_(shared.model, step_tokens, shared.backend->device(), stream_) {}

  absl::Status Open() {
    Device& device = shared_.backend->device();
    QUIRE_ASSIGN_OR_RETURN(done_, device.CreateEvent());
    QUIRE_ASSIGN_OR_RETURN(Buffer block, device.Allocate(tensors_.bytes()));
    return tensors_.Attach(std::move(block));
  }

  absl::StatusOr<int32_t> Admit(uint64_t sequence, absl::Span<const TokenId> prompt,
                                std::string_view salt) override {
    QUIRE_ASSIGN_OR_RETURN(const Admission admitted,
                           cache_.Admit(prompt, {.scope = {.salt = salt}}));
    handles_[sequence] = admitted.sequence;
    return admitted.cached_tokens;
  }

  absl::Status BeginStep(absl::Span<const Chunk> chunks) override {
    entries_.clear();
    for (const Chunk& chunk : chunks) entries_.push_back({handles_[chunk.sequence], chunk.tokens});
    QUIRE_ASSIGN_OR_RETURN(step_, cache_.BeginStep(entries_, stream_));
    return absl::OkStatus();
  }

  absl::Status FinishStep(absl::Span<const Chunk> chunks, absl::Span<Sample> samples) override {
    absl::Status status = tensors_.Gather(chunks);
    for (const int32_t layer : shared_.model.layers()) {
      if (!status.ok()) break;
      const int32_t owner = shared_.model.shape().KeysOf(layer);
      status = cache_.Attend(step_, owner, Arguments(layer, samples), stream_);
    }
    status.Update(status.ok() ? cache_.Commit(step_) : cache_.Abort(step_));
    health_.Update(done_->Record(stream_));
    health_.Update(done_->Synchronize());
    status.Update(health_);
    return status.ok() ? tensors_.Collect(samples) : status;
  }

  void Free(uint64_t sequence) override {
    freed_.Update(cache_.Free(handles_[sequence]));
    handles_.erase(sequence);
  }

  absl::Status Flush() override { return std::exchange(freed_, absl::OkStatus()); }
  absl::Status health() const override { return health_; }

 private:
  AttendArgs Arguments(int32_t layer, absl::Span<const Sample> samples) const {
    const AttentionConfig& config = shared_.model.GroupOf(layer).config;
    const LayerExtents extents = tensors_.Layer(layer, samples);
    const auto input = [this](Extent extent, int64_t heads, int64_t dim) {
      return DenseRows<const void>(tensors_.at(extent), heads, dim);
    };
    AttendArgs args = shared_.layers[layer];
    args.query = input(extents.query, config.query_heads, config.key_dim);
    if (extents.key.size > 0)
      args.append.keys = input(extents.key, config.kv_heads, config.key_dim);
    if (extents.value.size > 0) {
      args.append.values = input(extents.value, config.kv_heads, config.value_dim);
    }
    args.output =
        DenseRows<void>(tensors_.at(extents.output), config.query_heads, config.value_dim);
    return args;
  }

  Shared& shared_;
  PagedKvCache& cache_;
  const Stream stream_;
  StepTensors tensors_;
  std::unique_ptr<Event> done_;
  absl::flat_hash_map<uint64_t, SequenceId> handles_;
  std::vector<StepEntry> entries_;
  StepId step_ = {};
  absl::Status freed_;
  absl::Status health_;
};

class DirectTarget final : public Target {
 public:
  DirectTarget(std::unique_ptr<AttentionBackend> backend, ModelShape shape)
      : shared_{.model = StandInModel(std::move(shape)), .backend = std::move(backend)} {}

  absl::Status Open(CacheOptions options) {
    AttentionBackend& backend = *shared_.backend;
    info_ = {.backend = std::string(backend.name()),
             .device = backend.device().info().name,
             .host_bytes = options.host_bytes,
             .max_sequence_length = options.max_sequence_length,
             .max_step_tokens = options.max_step_tokens};
    for (const LayerGroup& group : options.groups) info_.pages.push_back(group.num_pages);
    QUIRE_ASSIGN_OR_RETURN(shared_.stream, backend.device().CreateStream());
    QUIRE_ASSIGN_OR_RETURN(shared_.cache, PagedKvCache::Create(backend, std::move(options)));
    return ConfigureLayers(shared_);
  }

  const StandInModel& model() const override { return shared_.model; }
  const TargetInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Connection>> Connect(int32_t step_tokens) override {
    auto connection = std::make_unique<DirectConnection>(shared_, step_tokens);
    QUIRE_RETURN_IF_ERROR(connection->Open());
    return connection;
  }

  absl::StatusOr<CacheTotals> Totals() override {
    const CacheStats stats = shared_.cache->Stats();
    return CacheTotals{stats.peak_pages_in_use, stats.host_tokens};
  }

 private:
  Shared shared_;
  TargetInfo info_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> OpenDirectTarget(std::unique_ptr<AttentionBackend> backend,
                                                         ModelShape shape, CacheOptions cache) {
  auto target = std::make_unique<DirectTarget>(std::move(backend), std::move(shape));
  QUIRE_RETURN_IF_ERROR(target->Open(std::move(cache)));
  return target;
}

}  // namespace quire::load
