#include "backend/cpu/index_plan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "backend/cpu/tensors.h"
#include "backend/host_batch.h"
#include "backend/interruption.h"
#include "backend/kv_format.h"
#include "kernels/cpu/best_keys.h"

namespace quire::cpu {
namespace {

// Where the parts of a thread's memory start, in bytes. The tile's scratch comes first.
struct Layout {
  explicit Layout(const AttentionConfig& config)
      : padded_heads(CeilDiv(config.query_heads, kMaxPanelRows) * kMaxPanelRows),
        panels(Align(TileScratchFloats(ShapeOf(config)) * sizeof(float))),
        weights(panels + padded_heads * config.key_dim * sizeof(float)),
        best(weights + padded_heads * sizeof(float)),
        end(Align(best + BestKeys::Bytes(config.selection.max_entries))) {}

  size_t padded_heads;
  size_t panels;
  size_t weights;
  size_t best;
  size_t end;
};

// The last sequence that starts at or before row `token`, or -1.
int32_t SequenceAt(const Batch& batch, int32_t token) {
  if (!batch.q_offsets) return token / (batch.num_tokens / batch.num_sequences);
  int32_t before = -1;
  for (int32_t after = batch.num_sequences; after - before > 1;) {
    const int32_t middle = before + (after - before) / 2;
    (batch.q_offsets[middle] <= token ? before : after) = middle;
  }
  return before;
}

class IndexPlan final : public Plan {
 public:
  IndexPlan(const PlanSpec& spec, Workspace workspace, ThreadPool& pool)
      : config_(spec.config),
        simd_(*spec.simd),
        layout_(config_),
        memory_(Align(workspace.data)),
        pool_(pool) {}

  absl::Status Schedule(const Batch& batch, Stream /*stream*/) override {
    batch_ = batch;
    return absl::OkStatus();
  }

  absl::Status Attend(const AttendArgs& /*args*/, Stream /*stream*/) override {
    return absl::UnimplementedError("this plan computes only TopKeys");
  }

  absl::Status TopKeys(const TopKeysArgs& args, Stream /*stream*/) override {
    Interruption interruption;
    // Later tokens usually see more keys. They go first, so that threads end level.
    pool_.Run(
        batch_.num_tokens,
        [&](int64_t index, int thread) {
          RunToken(args, static_cast<int32_t>(batch_.num_tokens - 1 - index), thread, interruption);
        },
        [&] { interruption.Poll(); });
    return interruption.status();
  }

  std::string Describe() const override {
    return absl::StrFormat("cpu %s top_keys x%d", simd_.name, pool_.threads());
  }

 private:
  IndexQuery LoadQuery(const TopKeysArgs& args, const HostSequence& sequence, int64_t query,
                       std::byte* memory) const {
    auto* panels = reinterpret_cast<float*>(memory + layout_.panels);
    auto* weights = reinterpret_cast<float*>(memory + layout_.weights);
    std::fill(panels, weights + layout_.padded_heads, 0.0F);
    const int64_t dim = config_.key_dim;
    std::array<float, kMaxDim> row;
    for (int32_t head = 0; head < config_.query_heads; ++head) {
      const int64_t offset = sequence.RowOffset(args.query, query, head);
      simd_.widen(Element::kFloat8, Advance(args.query.data, offset, DType::kFloat8E4M3),
                  config_.key_dim, row.data());
      const int32_t lane = head % simd_.panel_rows;
      for (int64_t d = 0; d < dim; ++d) {
        panels[(head - lane) * dim + d * simd_.panel_rows + lane] = row[d];
      }
      weights[head] = args.weights.data[sequence.RowOffset(args.weights, query, head)];
    }
    return {config_.query_heads, config_.key_dim, panels, weights};
  }

  void RunToken(const TopKeysArgs& args, int32_t token, int thread,
                Interruption& interruption) const {
    const int32_t index = SequenceAt(batch_, token);
    if (index < 0 || interruption.happened()) return;
    const HostSequence sequence(config_, batch_, index);
    const int64_t query = token - sequence.first_token();
    if (query >= sequence.q_len()) return;

    std::byte* memory = memory_ + thread * layout_.end;
    const IndexQuery heads = LoadQuery(args, sequence, query, memory);
    const GroupScales format = FormatOf(config_).key.scales;
    BestKeys best(config_.selection.max_entries,
                  reinterpret_cast<uint64_t*>(memory + layout_.best));
    const KeyRange keys = sequence.VisibleKeys(query);
    KeyTile tile;
    std::array<float, kTileKeys> scales;
    std::array<float, kTileKeys> sums;
    for (int64_t first = keys.begin; first < keys.end; first += kTileKeys) {
      if (thread == ThreadPool::kCaller ? interruption.Poll() : interruption.happened()) return;
      tile.count = static_cast<int>(std::min<int64_t>(kTileKeys, keys.end - first));
      for (int i = 0; i < tile.count; ++i) {
        const TokenAddress address = sequence.Locate(args.cache, first + i);
        tile.keys.first_head[i] = address.key;
        scales[i] = format.Load(address.scales, 0);
      }
      simd_.score_index(heads, tile, reinterpret_cast<float*>(memory), sums.data());
      for (int i = 0; i < tile.count; ++i) {
        best.Offer(static_cast<int32_t>(first + i), sums[i] * scales[i]);
      }
    }
    best.Finish(args.entries.data + sequence.RowOffset(args.entries, query, 0));
  }

  AttentionConfig config_;
  const Simd& simd_;
  Layout layout_;
  std::byte* memory_;
  ThreadPool& pool_;
  Batch batch_;
};

}  // namespace

size_t IndexWorkspaceBytes(const PlanSpec& spec) {
  return Layout(spec.config).end * spec.threads + kScratchAlignment;
}

std::unique_ptr<Plan> MakeIndexPlan(const PlanSpec& spec, Workspace workspace, ThreadPool& pool) {
  return std::make_unique<IndexPlan>(spec, workspace, pool);
}

}  // namespace quire::cpu
