// The registry checks every argument before it arrives here; quire/validation.h says what may be
// assumed. It also refuses, by name, every feature that Features() does not declare.

#include "plain_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <utility>

namespace example {
namespace {

using Bf16 = uint16_t;

float Widen(Bf16 bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

Bf16 Narrow(float value) {  // To nearest even.
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

class PlainPlan final : public quire::Plan {
 public:
  // A plan may not allocate once it is prepared, so a row's running sum is in the workspace.
  PlainPlan(const quire::AttentionConfig& config, quire::Workspace workspace)
      : config_(config), total_(static_cast<float*>(workspace.data), config.value_dim) {}

  absl::Status Schedule(const quire::Batch& batch, quire::Stream /*stream*/) override {
    batch_ = batch;
    return absl::OkStatus();
  }

  absl::Status Attend(const quire::AttendArgs& args, quire::Stream /*stream*/) override {
    for (int64_t index = 0; index < batch_.num_sequences; ++index) {
      if (args.append.keys.data != nullptr) Append(args, SequenceAt(index));
    }
    for (int64_t index = 0; index < batch_.num_sequences; ++index) {
      const Sequence sequence = SequenceAt(index);
      for (int64_t query = 0; query < sequence.q_len; ++query) {
        for (int64_t head = 0; head < config_.query_heads; ++head) {
          AttendRow(args, sequence, query, head);
        }
      }
    }
    return absl::OkStatus();
  }

  std::string Describe() const override { return "plain loops"; }

 private:
  struct Sequence {
    int64_t index;
    int64_t first_token;
    int64_t q_len;
    int64_t kv_len;
    int64_t first_entry;  // Of its row of the page table.

    template <typename Element, typename Stored>
    Element* Row(const quire::Rows<Stored>& rows, int64_t query, int64_t head) const {
      const int64_t start = rows.sequence_stride != 0 ? index * rows.sequence_stride
                                                      : first_token * rows.token_stride;
      return static_cast<Element*>(rows.data) + start + query * rows.token_stride +
             head * rows.head_stride;
    }
  };

  Sequence SequenceAt(int64_t index) const {
    const auto first_token = [&](int64_t s) {
      return batch_.q_offsets ? batch_.q_offsets[s] : s * batch_.num_tokens / batch_.num_sequences;
    };
    const quire::PageTable& pages = batch_.pages;
    return {.index = index,
            .first_token = first_token(index),
            .q_len = first_token(index + 1) - first_token(index),
            .kv_len = batch_.kv_lens[index] + batch_.kv_len_offset,
            .first_entry = (pages.rows ? pages.rows[index] : index) * pages.row_stride};
  }

  Bf16* Slot(const quire::CacheTensor& tensor, const Sequence& sequence, int64_t position,
             int64_t kv_head) const {
    const int64_t page = batch_.pages.entries[sequence.first_entry + position / config_.page_size];
    return static_cast<Bf16*>(tensor.data) + page * tensor.page_stride +
           position % config_.page_size * tensor.token_stride + kv_head * tensor.head_stride;
  }

  void Append(const quire::AttendArgs& args, const Sequence& sequence) const {
    const int64_t first = sequence.kv_len - sequence.q_len;
    for (int64_t position = std::max<int64_t>(first, 0); position < sequence.kv_len; ++position) {
      for (int64_t head = 0; head < config_.kv_heads; ++head) {
        std::copy_n(sequence.Row<const Bf16>(args.append.keys, position - first, head),
                    config_.key_dim, Slot(args.cache.keys, sequence, position, head));
        std::copy_n(sequence.Row<const Bf16>(args.append.values, position - first, head),
                    config_.value_dim, Slot(args.cache.values, sequence, position, head));
      }
    }
  }

  // Online softmax: `sum` and `total_` are relative to the largest score so far.
  void AttendRow(const quire::AttendArgs& args, const Sequence& sequence, int64_t query,
                 int64_t head) {
    const int64_t position = query + sequence.kv_len - sequence.q_len;
    const int64_t left = config_.window.left;
    const int64_t right = config_.causal ? 0 : config_.window.right;
    const int64_t first = left < 0 ? 0 : std::max<int64_t>(position - left, 0);
    const int64_t end =
        right < 0 ? sequence.kv_len : std::min(position + right + 1, sequence.kv_len);
    const int64_t kv_head = head / (config_.query_heads / config_.kv_heads);
    const Bf16* q = sequence.Row<const Bf16>(args.query, query, head);

    constexpr float kNothing = -std::numeric_limits<float>::infinity();
    float maximum = args.sinks != nullptr ? args.sinks[head] : kNothing;
    float sum = maximum == kNothing ? 0 : 1;
    std::ranges::fill(total_, 0.0F);
    for (int64_t key = first; key < end; ++key) {
      const Bf16* k = Slot(args.cache.keys, sequence, key, kv_head);
      const Bf16* v = Slot(args.cache.values, sequence, key, kv_head);
      float score = 0;
      for (int d = 0; d < config_.key_dim; ++d) score += Widen(q[d]) * Widen(k[d]);
      score *= *args.scale;
      if (args.soft_cap > 0) score = args.soft_cap * std::tanh(score / args.soft_cap);

      const float earlier = std::exchange(maximum, std::max(maximum, score));
      const float rescale = std::exp(earlier - maximum);
      const float weight = std::exp(score - maximum);
      sum = sum * rescale + weight;
      for (size_t d = 0; d < total_.size(); ++d)
        total_[d] = total_[d] * rescale + weight * Widen(v[d]);
    }

    std::ranges::transform(total_, sequence.Row<Bf16>(args.output, query, head),
                           [&](float total) { return Narrow(sum == 0 ? 0 : total / sum); });
    if (args.lse.data != nullptr) {
      *sequence.Row<float>(args.lse, query, head) =
          sum == 0 ? args.empty_lse : maximum + std::log(sum);
    }
  }

  quire::AttentionConfig config_;
  std::span<float> total_;
  quire::Batch batch_;
};

// Only attention is new. The device and the cache's upkeep are those of the built-in `cpu`.
class PlainBackend final : public quire::AttentionBackend {
 public:
  explicit PlainBackend(std::unique_ptr<quire::AttentionBackend> cpu) : cpu_(std::move(cpu)) {}

  std::string_view name() const override { return "plain"; }
  quire::Device& device() const override { return cpu_->device(); }

  quire::FeatureSet Features() const override {
    using enum quire::Feature;
    return {kWindow, kBatchInvariance, kSoftCap, kSinks, kAppend, kKeysBeyondLimit};
  }

  absl::Status Supports(const quire::AttentionConfig& config) const override {
    constexpr quire::DType kBf16 = quire::DType::kBFloat16;
    if (config.query_type != kBf16 || config.kv_type != kBf16) {
      return absl::UnimplementedError("plain needs a query_type and kv_type of bf16; use cpu");
    }
    if (config.table_form != quire::PageTableForm::kTable) {
      return absl::UnimplementedError("plain needs the table_form kTable; use cpu");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<size_t> WorkspaceBytes(const quire::AttentionConfig& config,
                                        const quire::BatchLimits& /*limits*/) const override {
    return config.value_dim * sizeof(float);
  }

  absl::StatusOr<std::unique_ptr<quire::Plan>> Prepare(const quire::AttentionConfig& config,
                                                       const quire::BatchLimits& /*limits*/,
                                                       quire::Workspace workspace,
                                                       quire::Stream /*stream*/) override {
    return std::make_unique<PlainPlan>(config, workspace);
  }

  absl::Status WriteKv(const quire::WriteKvArgs& args, quire::Stream stream) override {
    return cpu_->WriteKv(args, stream);
  }
  absl::Status CopyPages(const quire::CopyPagesArgs& args, quire::Stream stream) override {
    return cpu_->CopyPages(args, stream);
  }
  absl::Status Merge(const quire::MergeArgs& args, quire::Stream stream) override {
    return cpu_->Merge(args, stream);
  }

 private:
  std::unique_ptr<quire::AttentionBackend> cpu_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<quire::AttentionBackend>> CreatePlainBackend(
    const quire::BackendOptions& options) {
  absl::StatusOr<std::unique_ptr<quire::AttentionBackend>> cpu =
      quire::CreateBackend("cpu", options);
  if (!cpu.ok()) return cpu.status();
  return std::make_unique<PlainBackend>(*std::move(cpu));
}

}  // namespace example
