#include "bench/load/remote_target.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "backend/kv_format.h"
#include "bench/load/step_tensors.h"
#include "client/client.h"
#include "client/shared_memory.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

constexpr uint64_t kRegion = 1;
constexpr uint64_t kStep = 1;  // A session has one step open at a time.
// Inline responses wait in memory until they are collected.
constexpr size_t kInlineLayersAhead = 4;

// The most tokens whose tensors fit one call.
int32_t MostStepTokens(const ModelShape& model, const v1::Limits& limits, Transport transport) {
  constexpr int64_t kFramingBytes = 4096;
  int64_t most = limits.max_step_tokens();
  for (const ModelGroup& group : model.groups) {
    const AttentionConfig& config = group.config;
    const int64_t size = SizeOf(config.query_type);
    const int64_t output = size * OutputElements(config);
    const int64_t input = size * (QueryElements(config) + KvElements(config, Role::kKey) +
                                  KvElements(config, Role::kValue));
    if (transport != Transport::kCudaIpc) {
      most = std::min(most, (limits.max_staging_bytes() - kFramingBytes) / (input + output));
    }
    if (transport == Transport::kInline) {
      most = std::min(most, (limits.max_message_bytes() - kFramingBytes) / std::max(input, output));
    }
  }
  return static_cast<int32_t>(std::max<int64_t>(most, 1));
}

class RemoteConnection final : public Connection {
 public:
  RemoteConnection(const StandInModel& model, Transport transport, Device& device,
                   std::unique_ptr<OwnedStream> stream, int32_t step_tokens)
      : model_(model),
        transport_(transport),
        device_(device),
        stream_(std::move(stream)),
        tensors_(model, step_tokens, device, stream_->get()) {}

  // The server must let go of the region before its memory is released.
  ~RemoteConnection() override {
    if (session_ != nullptr) session_->Close().IgnoreError();
  }

  absl::Status Open(const ClientOptions& options) {
    QUIRE_ASSIGN_OR_RETURN(const auto client, Client::Connect(options));
    QUIRE_ASSIGN_OR_RETURN(session_, client->OpenSession());
    QUIRE_ASSIGN_OR_RETURN(Buffer block, MakeBlock());
    QUIRE_RETURN_IF_ERROR(tensors_.Attach(std::move(block)));
    for (const int32_t layer : model_.layers()) ConfigureLayer(layer);
    return session_->WaitAll();
  }

  absl::StatusOr<int32_t> Admit(uint64_t sequence, absl::Span<const TokenId> prompt,
                                std::string_view salt) override {
    QUIRE_ASSIGN_OR_RETURN(const v1::SessionResponse response,
                           session_->Wait(session_->Admit(sequence, prompt, salt)));
    return response.admitted().cached_tokens();
  }

  absl::Status BeginStep(absl::Span<const Chunk> chunks) override {
    entries_.clear();
    for (const Chunk& chunk : chunks) entries_.push_back({chunk.sequence, chunk.tokens});
    const Ticket begun = session_->BeginStep(kStep, entries_);
    gathered_ = tensors_.Gather(chunks);  // While the request travels.
    gathered_.Update(device_.Synchronize(stream_->get()));
    return session_->Wait(begun).status();
  }

  absl::Status FinishStep(absl::Span<const Chunk>, absl::Span<Sample> samples) override {
    absl::Status status = gathered_;
    if (status.ok()) status = AttendAndCommit(samples);
    if (status.ok()) return tensors_.Collect(samples);
    session_->Abort(kStep);
    session_->WaitAll().IgnoreError();  // Later failures follow from the first.
    return status;
  }

  void Free(uint64_t sequence) override { session_->Free(sequence); }
  absl::Status Flush() override { return session_->WaitAll(); }
  absl::Status health() const override { return session_->stream_status(); }

 private:
  bool is_inline() const { return transport_ == Transport::kInline; }

  absl::StatusOr<Buffer> MakeBlock() {
    if (transport_ == Transport::kSharedMemory) {
      return CreateSharedRegion(*session_, kRegion, tensors_.bytes());
    }
    QUIRE_ASSIGN_OR_RETURN(Buffer block, device_.Allocate(tensors_.bytes()));
    if (transport_ == Transport::kCudaIpc) {
      QUIRE_ASSIGN_OR_RETURN(const std::string handle, device_.Export(block.get()));
      session_->RegisterCudaIpc(kRegion, handle, tensors_.bytes());
    }
    return block;
  }

  void ConfigureLayer(int32_t layer) {
    const ModelGroup& group = model_.GroupOf(layer);
    const bool scaled =
        FormatOf(group.config).takes_scales() && model_.shape().KeysOf(layer) == layer;
    if (!group.has_sinks && !scaled) return;
    v1::ConfigureLayer parameters;
    parameters.set_layer(layer);
    for (const float sink : model_.Sinks(layer)) parameters.mutable_scores()->add_sinks(sink);
    if (scaled) parameters.add_key_scales(StandInModel::kKeyScale);
    if (scaled && !group.config.latent) parameters.add_value_scales(StandInModel::kValueScale);
    session_->ConfigureLayer(std::move(parameters));
  }

  TensorSource Source(Extent extent) const {
    if (extent.size == 0) return {};
    if (is_inline()) return {.bytes = {tensors_.at(extent), extent.size}};
    return {.slice = Slice{kRegion, extent.offset, extent.size}};
  }

  absl::Status AttendAndCommit(absl::Span<const Sample> samples) {
    tickets_.clear();
    size_t collected = 0;
    for (const int32_t layer : model_.layers()) {
      const LayerExtents extents = tensors_.Layer(layer, samples);
      tickets_.push_back(session_->Attend(kStep, layer,
                                          {.query = Source(extents.query),
                                           .key = Source(extents.key),
                                           .value = Source(extents.value),
                                           .output = Source(extents.output).slice}));
      if (is_inline() && tickets_.size() > kInlineLayersAhead) {
        QUIRE_RETURN_IF_ERROR(Receive(collected++, samples));
      }
    }
    session_->Commit(kStep);
    while (collected < tickets_.size()) QUIRE_RETURN_IF_ERROR(Receive(collected++, samples));
    return session_->WaitAll();
  }

  absl::Status Receive(size_t index, absl::Span<const Sample> samples) {
    const int32_t layer = model_.layers()[index];
    QUIRE_ASSIGN_OR_RETURN(const v1::SessionResponse response, session_->Wait(tickets_[index]));
    if (!is_inline()) return absl::OkStatus();
    const std::string& output = response.attended().output().data();
    const Extent extent = tensors_.Layer(layer, samples).output;
    if (output.size() != extent.size) {
      return absl::InternalError(absl::StrFormat("the server's output has %d bytes in place of %d",
                                                 output.size(), extent.size));
    }
    if (!samples.empty() && samples.front().layer == layer) {
      std::memcpy(tensors_.at(extent), output.data(), output.size());
    }
    return absl::OkStatus();
  }

  const StandInModel& model_;
  const Transport transport_;
  Device& device_;
  const std::unique_ptr<OwnedStream> stream_;
  StepTensors tensors_;
  std::unique_ptr<ClientSession> session_;
  std::vector<SessionEntry> entries_;
  std::vector<Ticket> tickets_;  // One for each of the model's layers().
  absl::Status gathered_;
};

class RemoteTarget final : public Target {
 public:
  RemoteTarget(ClientOptions options, std::unique_ptr<Client> client, Transport transport,
               std::unique_ptr<Device> device)
      : options_(std::move(options)),
        client_(std::move(client)),
        transport_(transport),
        device_(std::move(device)),
        model_(client_->model()) {
    const v1::GetInfoResponse& server = client_->info();
    info_ = {.backend = server.backend(),
             .device = server.device(),
             .commit = client_->commit(),
             .host_bytes = static_cast<uint64_t>(server.host_cache_bytes()),
             .max_sequence_length = server.limits().max_sequence_length(),
             .max_step_tokens = MostStepTokens(model_.shape(), server.limits(), transport),
             .page_quota = server.limits().max_session_pages()};
    for (const v1::LayerGroup& group : server.model().groups()) {
      info_.pages.push_back(group.pages());
    }
  }

  const StandInModel& model() const override { return model_; }
  const TargetInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Connection>> Connect(int32_t step_tokens) override {
    QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<OwnedStream> stream, device_->CreateStream());
    auto connection = std::make_unique<RemoteConnection>(model_, transport_, *device_,
                                                         std::move(stream), step_tokens);
    QUIRE_RETURN_IF_ERROR(connection->Open(options_));
    return connection;
  }

  absl::StatusOr<CacheTotals> Totals() override {
    QUIRE_ASSIGN_OR_RETURN(const v1::GetStatsResponse stats, client_->GetStats());
    return CacheTotals{stats.peak_pages_in_use(), stats.host_tokens()};
  }

 private:
  const ClientOptions options_;
  const std::unique_ptr<Client> client_;
  const Transport transport_;
  const std::unique_ptr<Device> device_;  // Where the tensors are.
  const StandInModel model_;
  TargetInfo info_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> OpenRemoteTarget(const ClientOptions& options,
                                                         Transport transport) {
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<Client> client, Client::Connect(options));
  const v1::GetInfoResponse& server = client->info();
  if (transport == Transport::kSharedMemory && !server.shared_memory()) {
    return absl::FailedPreconditionError(
        "the server takes no shared memory; start it with --allow-shm, or use --transport "
        "inline");
  }
  std::unique_ptr<Device> device = OpenHostDevice();
  if (transport == Transport::kCudaIpc) {
    if (!server.cuda_ipc()) {
      return absl::FailedPreconditionError(
          "the server takes no CUDA IPC memory; start it on a GPU with --allow-cuda-ipc, or use "
          "--transport inline");
    }
    QUIRE_ASSIGN_OR_RETURN(device, OpenCudaDevice(server.device_index()));
  }
  return std::make_unique<RemoteTarget>(options, std::move(client), transport, std::move(device));
}

}  // namespace quire::load
