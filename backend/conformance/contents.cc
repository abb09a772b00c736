#include "backend/conformance/contents.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "backend/conformance/key_ranges.h"
#include "backend/conformance/lists.h"
#include "backend/conformance/random.h"
#include "backend/numeric.h"

namespace quire::conformance {
namespace {

enum Role : uint8_t { kKey, kValue, kQuery, kTree };

constexpr int kBankOffsets = 1 << 16;
constexpr int kLongestRow = 1024;
constexpr size_t kPackedRows = 1021;

// The standard deviations of a row's scores.
constexpr float kFlatSpread = 0.2;
constexpr float kPeakedSpread = 4;

// Numbers that get scaled back are spread wider, to use more of their format.
float SpreadOf(const AttentionConfig& config) { return FormatOf(config).takes_scales() ? 4 : 1; }

Contents::Bank ConstantBank(float number, uint8_t byte) {
  return {std::vector(kLongestRow, number),
          std::vector(kLongestRow * sizeof(float), std::byte{byte})};
}

std::shared_ptr<const Contents::Bank> MakeBank(DType type, std::vector<float> numbers) {
  std::vector<std::byte> stored(numbers.size() * SizeOf(type));
  StoreElements(type, numbers, stored.data());
  LoadElements(type, stored.data(), numbers);
  return std::make_shared<Contents::Bank>(Contents::Bank{std::move(numbers), std::move(stored)});
}

// The query type holds these numbers too, so that appending them loses nothing.
std::shared_ptr<const Contents::Bank> RandomBank(const AttentionConfig& config, float mean) {
  static std::map<std::tuple<DType, DType, float>, std::shared_ptr<const Contents::Bank>> banks;
  auto& bank = banks[{config.query_type, config.kv_type, mean}];
  if (bank == nullptr) {
    Random random(0);
    std::vector<float> numbers(kBankOffsets + kLongestRow);
    for (float& number : numbers) {
      number = RoundTo(config.query_type, mean + (random.Normal() * SpreadOf(config)));
    }
    bank = MakeBank(config.kv_type, std::move(numbers));
  }
  return bank;
}

// Whole rows, whose groups differ in scale. Without free scales, writing one gives its bytes again.
Contents::Bank MakePackedBank(const AttentionConfig& config, bool free_scales) {
  const KvFormat format = FormatOf(config);
  const size_t dim = config.key_dim;
  const std::shared_ptr<const Contents::Bank> normal =
      RandomBank(Gqa(1, 1, 8, config.query_type), 0);
  Contents::Bank bank = {std::vector<float>(kPackedRows * dim),
                         std::vector<std::byte>(kPackedRows * format.head_bytes())};
  const GroupScales& groups = format.key.scales;
  for (size_t index = 0; index < kPackedRows; ++index) {
    const std::span<float> row = std::span(bank.numbers).subspan(index * dim, dim);
    std::copy_n(&normal->numbers[Hash(index) % kBankOffsets], dim, row.begin());
    for (int group = 0; group < format.key.groups(); ++group) {
      const float gain = std::ldexp(1.0F, static_cast<int>(Hash(index, group) % 4) - 2);
      for (float& number : row.subspan(size_t{1} * group * groups.group, groups.group))
        number *= gain;
    }
    std::byte* stored = &bank.stored[index * format.head_bytes()];
    std::byte* scales = stored + format.Place(0, 0, 1).scales;
    // Rounding may lower a group's largest number so far that a second write halves its scale.
    for (int round = 0; round < 2; ++round) {
      format.key.Store(row, stored, scales);
      format.key.Load(stored, row, scales);
    }
    for (int group = 0; free_scales && group < format.key.groups(); ++group) {
      // With four bits, every product is still a bf16, to which a backend may round it.
      const float factor = static_cast<float>(9 + (Hash(group, index) % 7)) / 16;
      groups.Store(groups.Load(scales, group) * factor, group, scales);
    }
    if (free_scales) format.key.Load(stored, row, scales);
  }
  return bank;
}

std::shared_ptr<const Contents::Bank> KeyBank(const Scenario& scenario) {
  const AttentionConfig& config = scenario.config;
  if (!FormatOf(config).packed()) return RandomBank(config, 0);
  static std::map<std::tuple<DType, CacheFormat, bool>, std::shared_ptr<const Contents::Bank>>
      banks;
  auto& bank = banks[{config.query_type, config.kv_format, scenario.free_scales}];
  if (bank == nullptr) {
    bank = std::make_shared<Contents::Bank>(MakePackedBank(config, scenario.free_scales));
  }
  return bank;
}

// [position, kv_head, key then value].
std::shared_ptr<const Contents::Bank> LiteralBank(const Scenario& scenario,
                                                  const Literal& literal) {
  const AttentionConfig& config = scenario.config;
  const int overlap = config.latent ? config.value_dim : 0;
  const int longest = std::ranges::max(scenario.sequences, {}, &Sequence::kv_len).kv_len;
  std::vector<float> numbers;
  for (int position = 0; position < longest; ++position) {
    for (int head = 0; head < config.kv_heads; ++head) {
      numbers.insert(numbers.end(), overlap, literal.value(position, head));
      numbers.insert(numbers.end(), config.key_dim - overlap, literal.key(position));
      numbers.insert(numbers.end(), config.value_dim, literal.value(position, head));
    }
  }
  return MakeBank(config.kv_type, std::move(numbers));
}

}  // namespace

Contents::Contents(const Scenario& scenario)
    : scenario_(&scenario),
      format_(FormatOf(scenario.config)),
      bank_(scenario.literal ? LiteralBank(scenario, *scenario.literal) : KeyBank(scenario)),
      value_bank_(scenario.literal || format_.packed()
                      ? bank_
                      : RandomBank(scenario.config, scenario.value_mean)),
      zeros_(ConstantBank(0, 0)),
      nans_(ConstantBank(NAN, scenario.nan.value_or(StoredNan()).byte)),
      scale_(scenario.scale.value_or(static_cast<float>(
          1 / std::sqrt(scenario.config.latent ? 192 : scenario.config.key_dim)))) {}

Contents::Row Contents::RowAt(int sequence, int position, int kv_head, bool value) const {
  const AttentionConfig& config = scenario_->config;
  const Sequence& shape = scenario_->sequences[sequence];
  const Role role = value && !config.latent ? kValue : kKey;
  const std::optional<int> prefix = shape.PrefixAt(position);
  const int owner = prefix ? -1 - *prefix : Identity(sequence);
  size_t offset = Hash(scenario_->seed, role, owner, position, kv_head) % kBankOffsets;
  if (format_.packed()) offset = offset % kPackedRows * config.key_dim;
  if (scenario_->literal) {
    offset = (position * config.kv_heads) + kv_head;
    offset = (offset * (config.key_dim + config.value_dim)) + (role == kValue ? config.key_dim : 0);
  }
  return Slice(role == kValue ? *value_bank_ : *bank_, offset, value);
}

Contents::Row Contents::Slice(const Bank& bank, size_t offset, bool value) const {
  const AttentionConfig& config = scenario_->config;
  const size_t dim = value ? config.value_dim : config.key_dim;
  const std::span<const float> numbers = std::span(bank.numbers).subspan(offset, dim);
  if (format_.packed()) {
    const size_t bytes = format_.head_bytes();
    return {numbers, std::span(bank.stored).subspan(offset / config.key_dim * bytes, bytes)};
  }
  const size_t size = format_.stride_bytes;
  return {numbers, std::span(bank.stored).subspan(offset * size, dim * size)};
}

Contents::Row Contents::StoredAt(int sequence, int position, int kv_head, bool value) const {
  const std::optional<StoredNan>& nan = scenario_->nan;
  if (nan && nan->sequence == sequence && nan->position == position && kv_head == 0 &&
      (nan->in_value == value || scenario_->config.latent)) {
    return Slice(nans_, 0, value);
  }
  if (scenario_->first_key_lead > 0 && position == 0 && value) return Slice(zeros_, 0, value);
  return RowAt(sequence, position, kv_head, value);
}

Contents::Row Contents::Key(int sequence, int position, int kv_head) const {
  return StoredAt(sequence, position, kv_head, false);
}

Contents::Row Contents::Value(int sequence, int position, int kv_head) const {
  return StoredAt(sequence, position, kv_head, true);
}

// A key on either side of each edge, where a mask that is off by one changes the whole row.
int Contents::NeedlePosition(int sequence, int token, int kv_head, uint64_t choice) const {
  const Sequence& shape = scenario_->sequences[sequence];
  if (scenario_->has_lists()) {
    const int64_t needle = KeyList(*scenario_, sequence, token, kv_head).Needle(choice);
    return static_cast<int>(std::clamp<int64_t>(needle, 0, shape.kv_len - 1));
  }
  const Window& window = scenario_->config.window;
  const int own = token + shape.kv_len - shape.q_len;
  int first = window.left >= 0 ? own - window.left : shape.kv_start;
  int last = window.right >= 0 && !scenario_->config.causal ? own + window.right : own;
  if (scenario_->has_ranges()) {
    const Bounds seen = SeenKeys(*scenario_, sequence, token);
    first = static_cast<int>(seen.first);
    last = static_cast<int>(seen.last);
  }
  const int anywhere = static_cast<int>((choice >> 8) % shape.kv_len);
  const std::array positions = {first - 1,        first,    last,           last + 1,
                                shape.kv_len - 1, anywhere, anywhere & ~63, anywhere | 63};
  return std::clamp(positions[choice % positions.size()], 0, shape.kv_len - 1);
}

std::vector<float> Contents::Query(int sequence, int token, int head) const {
  const AttentionConfig& config = scenario_->config;
  std::vector<float> query(config.key_dim);
  if (scenario_->literal) {
    std::fill(query.begin() + (config.latent ? config.value_dim : 0), query.end(),
              scenario_->literal->query);
    return query;
  }
  const int prompt_token = scenario_->sequences[sequence].first_token + token;
  const uint64_t hash = Hash(scenario_->seed, kQuery, Identity(sequence), prompt_token, head);
  const int kv_head = head / (config.query_heads / config.kv_heads);
  const int kv_len = scenario_->sequences[sequence].kv_len;
  const float root_dim = std::sqrt(static_cast<float>(config.key_dim));
  const uint64_t kind = hash % 8;

  const float* direction = &bank_->numbers[(hash >> 8) % kBankOffsets];
  float spread = kPeakedSpread;
  const auto key_at = [&](int position) {
    return RowAt(sequence, position, kv_head, false).numbers.data();
  };
  if (scenario_->first_key_lead > 0) {
    direction = key_at(0);
    spread = scenario_->first_key_lead / root_dim;
  } else if (scenario_->scores == Scores::kFlat ||
             (scenario_->scores == Scores::kMixed && kind < 2)) {
    spread = kFlatSpread;
  } else if (scenario_->scores == Scores::kMixed && kind >= 4 && kv_len > 0) {
    direction = key_at(NeedlePosition(sequence, token, kv_head, hash >> 8));
    // The needle weighs about as much as all other keys together, or else dwarfs them.
    const int64_t keys = scenario_->has_lists() ? scenario_->MostKeys(sequence) : kv_len;
    spread = (kind == 7 ? 30 : std::log(static_cast<float>(keys)) + 1) / root_dim;
  }
  const float variance = SpreadOf(config) * SpreadOf(config);
  const float factor = spread / (scale_ * KeyScale(kv_head) * variance * root_dim);
  for (int d = 0; d < config.key_dim; ++d) {
    query[d] = RoundTo(config.query_type, factor * direction[d]);
  }
  return query;
}

float Contents::Fp8Scale(int kv_head, bool value) const {
  const Scenario& scenario = *scenario_;
  if (!format_.takes_scales() || scenario.fp8_scales == Sharing::kNone) {
    return 1;
  }
  if (scenario.literal) return value ? scenario.literal->value_scale : scenario.literal->key_scale;
  const int step = scenario.fp8_scales == Sharing::kShared ? 0 : kv_head % 5;
  return scenario.fp8_gain * ((value ? 0.37F : 0.21F) + (0.06F * static_cast<float>(step)));
}

float Contents::KeyScale(int kv_head) const { return Fp8Scale(kv_head, false); }

float Contents::ValueScale(int kv_head) const {
  return Fp8Scale(kv_head, !scenario_->config.latent);
}

float Contents::Sink(int head) const {
  if (scenario_->literal) return scenario_->literal->sink;
  return (static_cast<float>(head * 5 % 13) * 0.9F) - 2;
}

float Contents::Slope(int sequence, int head) const {
  if (scenario_->alibi == Sharing::kNone) return 0;
  const int shift = scenario_->alibi == Sharing::kSeparate ? Identity(sequence) : 0;
  return std::exp2(-1.25F - static_cast<float>(((head * 3) + shift) % 8));
}

uint64_t Contents::TreeWord(int sequence, int token) const {
  const auto hash = [&](int draft) {
    return Hash(scenario_->seed, kTree, Identity(sequence), draft);
  };
  if (Identity(sequence) % 2 != 0 || token >= kMaxTreeTokens) return hash(token);
  uint64_t ancestors = 0;
  for (int draft = token; draft >= 0; draft -= 1 + static_cast<int>(hash(draft) % 4)) {
    ancestors |= uint64_t{1} << draft;
  }
  return ancestors;
}

}  // namespace quire::conformance
