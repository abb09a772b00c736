#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/host_batch.h"
#include "backend/host_selection.h"
#include "backend/interruption.h"
#include "backend/kv_format.h"
#include "backend/numeric.h"
#include "backend/reference/exact_row.h"
#include "backend/reference/top_keys.h"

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
    format.key.Store(row, address.key + (head * cache.keys.head_stride * format.stride_bytes),
                     address.scales);
    if (config.latent) continue;

    row.resize(config.value_dim);
    LoadAt(config.query_type, source.values.data, offset_in(source.values, head), row);
    for (float& element : row) element /= ScaleOf(cache.value_scales, head);
    format.value.Store(row,
                       address.value + (head * cache.values.head_stride * format.stride_bytes));
  }
}

// Appends one KV head's key to `elements`, and then its value unless the cache is latent.
void LoadToken(const AttentionConfig& config, const KvCache& cache, TokenAddress address,
               int64_t head, std::vector<float>& elements) {
  const KvFormat format = FormatOf(config);
  const int64_t head_bytes = head * format.stride_bytes;
  elements.resize(elements.size() + config.key_dim);
  format.key.Load(address.key + (head_bytes * cache.keys.head_stride),
                  std::span(elements).last(config.key_dim), address.scales);
  if (config.latent) return;
  elements.resize(elements.size() + config.value_dim);
  format.value.Load(address.value + (head_bytes * cache.values.head_stride),
                    std::span(elements).last(config.value_dim));
}

// As LoadToken, for each key of a list. Two caches have their own scales, so it applies them.
void LoadList(const AttentionConfig& config, const KvCache& cache, SelectedKeys list, int64_t head,
              std::vector<float>& elements) {
  for (TokenAddress address = list.Next(); address.key != nullptr; address = list.Next()) {
    const size_t start = elements.size();
    LoadToken(config, cache, address, head, elements);
    for (size_t i = start; i < elements.size(); ++i) {
      const bool in_key = std::cmp_less(i - start, config.key_dim);
      elements[i] *= ScaleOf(in_key ? cache.key_scales : cache.value_scales, head);
    }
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
    elements_.reserve((range_.end - range_.begin) * stride_);
    for (int64_t j = range_.begin; j < range_.end && !interruption.Poll(); ++j) {
      LoadToken(config, cache, sequence.Locate(cache, j), head, elements_);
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
    Interruption interruption;
    for (int32_t s = 0; s < batch_.num_sequences; ++s) {
      const HostSequence sequence(config_, batch_, s);
      for (int32_t kv_head = 0; kv_head < config_.kv_heads; ++kv_head) {
        if (config_.selection.max_entries > 0) {
          AttendToLists(args, sequence, s, kv_head, interruption);
        } else {
          AttendToRanges(args, sequence, s, kv_head, interruption);
        }
        if (interruption.happened()) return interruption.status();
      }
    }
    return absl::OkStatus();
  }

  absl::Status TopKeys(const TopKeysArgs& args, Stream /*stream*/) override {
    return ReferenceTopKeys(config_, batch_, args);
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

  int32_t group() const { return config_.query_heads / config_.kv_heads; }

  void AttendToRanges(const AttendArgs& args, const HostSequence& sequence, int32_t s,
                      int32_t kv_head, Interruption& interruption) const {
    const GatheredHead gathered(config_, sequence, args.cache, kv_head, interruption);
    for (int64_t query = 0; query < sequence.q_len(); ++query) {
      for (int32_t head = kv_head * group(); head < (kv_head + 1) * group(); ++head) {
        if (interruption.Poll()) return;
        AttendToRange(args, sequence, gathered, {s, query, head, kv_head});
      }
    }
  }

  void AttendToRange(const AttendArgs& args, const HostSequence& sequence,
                     const GatheredHead& gathered, const Row& row) const {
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
    FinishRow(args, sequence, row,
              {.keys = keys,
               .values = values,
               .scale = ScaleOf(cache.key_scales, row.kv_head),
               .value_scale =
                   ScaleOf(config_.latent ? cache.key_scales : cache.value_scales, row.kv_head),
               .biases = biases});
  }

  void AttendToLists(const AttendArgs& args, const HostSequence& sequence, int32_t s,
                     int32_t kv_head, Interruption& interruption) const {
    const size_t value_offset = config_.latent ? 0 : config_.key_dim;
    const size_t stride = config_.key_dim + (config_.latent ? 0 : config_.value_dim);
    for (int64_t query = 0; query < sequence.q_len(); ++query) {
      std::vector<float> elements;
      const auto load = [&](const AttentionConfig& config, const KvCache& cache,
                            const Selection& lists) {
        LoadList(config, cache, {config, sequence, cache, lists, query, kv_head}, kv_head,
                 elements);
      };
      load(config_, args.cache, args.selection);
      if (config_.selection.max_extra_entries > 0) {
        load(ExtraConfig(config_, args.extra), args.extra.cache, args.extra.selection);
      }
      std::vector<const float*> keys;
      std::vector<const float*> values;
      for (size_t start = 0; start < elements.size(); start += stride) {
        keys.push_back(&elements[start]);
        values.push_back(&elements[start + value_offset]);
      }
      for (int32_t head = kv_head * group(); head < (kv_head + 1) * group(); ++head) {
        if (interruption.Poll()) return;
        FinishRow(args, sequence, {s, query, head, kv_head}, {.keys = keys, .values = values});
      }
    }
  }

  // Adds the query and the options to a problem that has the row's keys, and stores its results.
  void FinishRow(const AttendArgs& args, const HostSequence& sequence, const Row& row,
                 RowProblem problem) const {
    const auto offset_in = [&](const auto& rows) {
      return sequence.RowOffset(rows, row.query, row.head);
    };
    const std::vector<float> query =
        LoadKeySizedRow(config_, args.query, args.query_rope, offset_in);
    problem.query = query;
    problem.value_dim = config_.value_dim;
    problem.scale *= args.scale.value_or(1);
    problem.soft_cap = args.soft_cap;
    if (args.sinks != nullptr) problem.sink = args.sinks[row.head];
    const RowResult result = ExactRow(problem);

    std::vector<float> output(result.output.begin(), result.output.end());
    if (args.output_scale != nullptr) {
      for (float& element : output) element /= *args.output_scale;
    }
    StoreAt(OutputType(config_, args), output, args.output.data, offset_in(args.output));
    if (args.max_scores.data != nullptr) {
      args.max_scores.data[offset_in(args.max_scores)] = static_cast<float>(LargestScore(problem));
    }
    if (args.lse.data == nullptr) return;
    problem.sink.reset();
    const double lse = args.lse_omits_sinks ? ExactRow(problem).lse : result.lse;
    args.lse.data[offset_in(args.lse)] =
        lse == -kInfinity ? args.empty_lse : static_cast<float>(lse);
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
    format.key.Copy(from.key + key, from.scales, to.key + key, to.scales);
    if (config.latent) continue;
    const int64_t value = head * cache.values.head_stride * format.stride_bytes;
    format.value.Copy(from.value + value, nullptr, to.value + value, nullptr);
  }
}

class ReferenceBackend final : public AttentionBackend {
 public:
  std::string_view name() const override { return "reference"; }
  Device& device() const override { return *device_; }
  FeatureSet Features() const override {
    return kDefaultFeatures + FeatureSet{Feature::kTreeDepths,    Feature::kKeysBeyondLimit,
                                         Feature::kKeyRanges,     Feature::kSelection,
                                         Feature::kPackedFormats, Feature::kTopKeys,
                                         Feature::kFp8Output};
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
