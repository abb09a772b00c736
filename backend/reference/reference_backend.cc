#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "backend/host_batch.h"
#include "backend/interruption.h"
#include "backend/kv_format.h"
#include "backend/numeric.h"
#include "backend/reference/exact_row.h"

namespace quire {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

float ScaleOf(const Scales& scales, int64_t head) {
  return scales.data == nullptr ? 1 : scales.data[head * scales.head_stride];
}

template <typename Element>
int64_t FlatOffset(const Rows<Element>& rows, int64_t token, int64_t head) {
  return (token * rows.token_stride) + (head * rows.head_stride);
}

void LoadAt(DType type, const void* base, int64_t offset, std::span<float> row) {
  LoadElements(type, static_cast<const std::byte*>(base) + (offset * SizeOf(type)), row);
}

void StoreAt(DType type, std::span<const float> row, void* base, int64_t offset) {
  StoreElements(type, row, static_cast<std::byte*>(base) + (offset * SizeOf(type)));
}

// A query or key, which may come as two tensors. `offset_in` finds the row in either.
template <typename OffsetIn>
std::vector<float> LoadKeySizedRow(const AttentionConfig& config, const InputRows& main,
                                   const InputRows& rope, OffsetIn offset_in) {
  std::vector<float> row(config.key_dim);
  const size_t split = rope.data == nullptr ? config.key_dim : config.value_dim;
  LoadAt(config.query_type, main.data, offset_in(main), std::span(row).first(split));
  if (rope.data != nullptr) {
    LoadAt(config.query_type, rope.data, offset_in(rope), std::span(row).subspan(split));
  }
  return row;
}

// Stores every head of one token. `offset_in(rows, head)` finds it in a tensor of `source`.
template <typename OffsetIn>
void StoreToken(const AttentionConfig& config, const NewKv& source, OffsetIn offset_in,
                const KvCache& cache, TokenAddress address) {
  if (address.key == nullptr) return;
  const KvFormat format = FormatOf(config);
  for (int64_t head = 0; head < config.kv_heads; ++head) {
    std::vector<float> row =
        LoadKeySizedRow(config, source.keys, source.key_rope,
                        [&](const InputRows& rows) { return offset_in(rows, head); });
    for (float& element : row) element /= ScaleOf(cache.key_scales, head);
    format.key.Store(row, address.key + (head * cache.keys.head_stride * format.stride_bytes));
    if (config.latent) continue;

    row.resize(config.value_dim);
    LoadAt(config.query_type, source.values.data, offset_in(source.values, head), row);
    for (float& element : row) element /= ScaleOf(cache.value_scales, head);
    format.value.Store(row,
                       address.value + (head * cache.values.head_stride * format.stride_bytes));
  }
}

// One KV head's keys and values over a range, widened to float. Incomplete after an interruption.
class GatheredHead {
 public:
  GatheredHead(const AttentionConfig& config, const HostSequence& sequence, const KvCache& cache,
               int64_t head, Interruption& interruption)
      : range_(sequence.VisibleKeys()),
        value_offset_(config.latent ? 0 : config.key_dim),
        stride_(config.key_dim + (config.latent ? 0 : config.value_dim)) {
    const KvFormat format = FormatOf(config);
    const int64_t head_bytes = head * format.stride_bytes;
    elements_.reserve((range_.end - range_.begin) * stride_);
    for (int64_t j = range_.begin; j < range_.end && !interruption.Poll(); ++j) {
      elements_.resize(elements_.size() + stride_);
      const TokenAddress address = sequence.Locate(cache, j);
      const std::span<float> row = std::span(elements_).last(stride_);
      format.key.Load(address.key + (head_bytes * cache.keys.head_stride),
                      row.first(config.key_dim));
      if (config.latent) continue;
      format.value.Load(address.value + (head_bytes * cache.values.head_stride),
                        row.subspan(config.key_dim));
    }
  }

  const float* key(int64_t j) const { return &elements_[(j - range_.begin) * stride_]; }
  const float* value(int64_t j) const { return key(j) + value_offset_; }

 private:
  KeyRange range_;
  int64_t value_offset_;
  int64_t stride_;
  std::vector<float> elements_;
};

class ReferencePlan final : public Plan {
 public:
  explicit ReferencePlan(const AttentionConfig& config) : config_(config) {}

  absl::Status Schedule(const Batch& batch, Stream /*stream*/) override {
    batch_ = batch;
    return absl::OkStatus();
  }

  absl::Status Attend(const AttendArgs& args, Stream /*stream*/) override {
    if (args.append.keys.data != nullptr) Append(args);
    const int32_t group = config_.query_heads / config_.kv_heads;
    Interruption interruption;
    for (int32_t s = 0; s < batch_.num_sequences; ++s) {
      const HostSequence sequence(config_, batch_, s);
      for (int32_t kv_head = 0; kv_head < config_.kv_heads; ++kv_head) {
        const GatheredHead gathered(config_, sequence, args.cache, kv_head, interruption);
        for (int64_t query = 0; query < sequence.q_len(); ++query) {
          for (int32_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
            if (interruption.Poll()) return interruption.status();
            AttendRow(args, sequence, gathered, {s, query, head, kv_head});
          }
        }
      }
    }
    return absl::OkStatus();
  }

  std::string Describe() const override { return "reference float64"; }

 private:
  struct Row {
    int32_t sequence;
    int64_t query;
    int32_t head;
    int32_t kv_head;
  };

  void Append(const AttendArgs& args) const {
    for (int32_t s = 0; s < batch_.num_sequences; ++s) {
      const HostSequence sequence(config_, batch_, s);
      for (int64_t query = 0; query < sequence.q_len(); ++query) {
        const int64_t key = sequence.first_new_key() + query;
        if (key < 0) continue;
        const auto offset_in = [&](const InputRows& rows, int64_t head) {
          return sequence.RowOffset(rows, query, head);
        };
        StoreToken(config_, args.append, offset_in, args.cache, sequence.Locate(args.cache, key));
      }
    }
  }

  void AttendRow(const AttendArgs& args, const HostSequence& sequence, const GatheredHead& gathered,
                 const Row& row) const {
    const auto offset_in = [&](const auto& rows) {
      return sequence.RowOffset(rows, row.query, row.head);
    };
    const double slope =
        args.alibi_slopes == nullptr
            ? 0
            : args.alibi_slopes[(row.sequence * args.alibi_sequence_stride) + row.head];
    std::vector<const float*> keys;
    std::vector<const float*> values;
    std::vector<double> biases;
    const KeyRange visible = sequence.VisibleKeys(row.query);
    const uint64_t hidden = sequence.HiddenDrafts(row.query);
    for (int64_t j = visible.begin; j < visible.end; ++j) {
      const int64_t draft = j - sequence.first_new_key();
      if (hidden != 0 && draft >= 0 && ((hidden >> draft) & 1) != 0) continue;
      keys.push_back(gathered.key(j));
      values.push_back(gathered.value(j));
      const int64_t distance = sequence.QueryPosition(row.query) - sequence.KeyPosition(j);
      biases.push_back(-slope * static_cast<double>(std::abs(distance)));
    }

    const KvCache& cache = args.cache;
    const std::vector<float> query =
        LoadKeySizedRow(config_, args.query, args.query_rope, offset_in);
    RowProblem problem = {
        .query = query,
        .keys = keys,
        .values = values,
        .value_dim = config_.value_dim,
        .scale = double{args.scale.value_or(1)} * ScaleOf(cache.key_scales, row.kv_head),
        .value_scale = ScaleOf(config_.latent ? cache.key_scales : cache.value_scales, row.kv_head),
        .soft_cap = args.soft_cap,
        .biases = biases,
    };
    if (args.sinks != nullptr) problem.sink = args.sinks[row.head];
    const RowResult result = ExactRow(problem);

    const std::vector<float> output(result.output.begin(), result.output.end());
    StoreAt(config_.query_type, output, args.output.data, offset_in(args.output));
    if (args.lse.data != nullptr) {
      args.lse.data[offset_in(args.lse)] =
          result.lse == -kInfinity ? args.empty_lse : static_cast<float>(result.lse);
    }
  }

  AttentionConfig config_;
  Batch batch_;
};

void MergeRow(const MergeArgs& args, int64_t token, int64_t head) {
  const auto lse_of = [&](const PartialAttention& part) {
    const double lse = part.lse.data[FlatOffset(part.lse, token, head)];
    return std::isinf(lse) ? -kInfinity : lse;
  };
  const double first = lse_of(args.first);
  const double second = lse_of(args.second);
  const double largest = std::max(first, second);
  const bool empty = first == -kInfinity && second == -kInfinity;
  const double lse =
      empty ? args.empty_lse
            : largest + std::log(std::exp(first - largest) + std::exp(second - largest));

  std::vector<double> sum(args.dim);
  std::vector<float> row(args.dim);
  for (const PartialAttention* part : {&args.first, &args.second}) {
    if (lse_of(*part) == -kInfinity) continue;
    LoadAt(args.type, part->output.data, FlatOffset(part->output, token, head), row);
    const double weight = std::exp(lse_of(*part) - lse);
    for (size_t d = 0; d < sum.size(); ++d) sum[d] += weight * row[d];
  }
  row.assign(sum.begin(), sum.end());
  StoreAt(args.type, row, args.output.data, FlatOffset(args.output, token, head));
  if (args.lse.data != nullptr) {
    args.lse.data[FlatOffset(args.lse, token, head)] = static_cast<float>(lse);
  }
}

void CopyToken(const AttentionConfig& config, const KvCache& cache, TokenAddress from,
               TokenAddress to) {
  const KvFormat format = FormatOf(config);
  for (int64_t head = 0; head < config.kv_heads; ++head) {
    const int64_t key = head * cache.keys.head_stride * format.stride_bytes;
    std::memmove(to.key + key, from.key + key, format.key.bytes());
    if (config.latent) continue;
    const int64_t value = head * cache.values.head_stride * format.stride_bytes;
    std::memmove(to.value + value, from.value + value, format.value.bytes());
  }
}

class ReferenceBackend final : public AttentionBackend {
 public:
  std::string_view name() const override { return "reference"; }
  Device& device() const override { return *device_; }
  FeatureSet Features() const override {
    return kDefaultFeatures + FeatureSet{Feature::kTreeDepths, Feature::kKeysBeyondLimit};
  }

  absl::Status Supports(const AttentionConfig& /*config*/) const override {
    return absl::OkStatus();
  }

  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& /*config*/,
                                        const BatchLimits& /*limits*/) const override {
    return 0;
  }

  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& /*limits*/,
                                                Workspace /*workspace*/,
                                                Stream /*stream*/) override {
    return std::make_unique<ReferencePlan>(config);
  }

  absl::Status WriteKv(const WriteKvArgs& args, Stream /*stream*/) override {
    for (int64_t token = 0; token < args.num_tokens; ++token) {
      const auto offset_in = [token](const InputRows& rows, int64_t head) {
        return FlatOffset(rows, token, head);
      };
      StoreToken(args.config, args.source, offset_in, args.cache,
                 LocateSlot(args.config, args.cache, args.slots[token]));
    }
    return absl::OkStatus();
  }

  absl::Status CopyPages(const CopyPagesArgs& args, Stream /*stream*/) override {
    const int64_t page_size = args.config.page_size;
    for (int64_t i = 0; i < args.count; ++i) {
      const int64_t from = args.sources[i];
      const int64_t to = args.destinations[i];
      if (std::min(from, to) < 0 || std::max(from, to) >= args.cache.num_pages) continue;
      for (int64_t token = 0; token < page_size; ++token) {
        CopyToken(args.config, args.cache,
                  LocateSlot(args.config, args.cache, (from * page_size) + token),
                  LocateSlot(args.config, args.cache, (to * page_size) + token));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Merge(const MergeArgs& args, Stream /*stream*/) override {
    for (int64_t token = 0; token < args.num_tokens; ++token) {
      for (int64_t head = 0; head < args.heads; ++head) MergeRow(args, token, head);
    }
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<Device> device_ = OpenHostDevice();
};

}  // namespace

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateReferenceBackend(
    const BackendOptions& /*options*/) {
  return std::make_unique<ReferenceBackend>();
}

}  // namespace quire
