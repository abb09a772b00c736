#include "kv_cache/export_format.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "kv_cache/cache_options.h"
#include "kv_cache/hashes.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr std::string_view kMagic = "QUIRE-KV";
constexpr uint32_t kVersion = 1;
constexpr size_t kBlockBytes = 1 << 20;
constexpr size_t kMaxDescriptionBytesBesideTokens = 1 << 20;

// These numbers are stored, whatever becomes of the enum.
int32_t TypeCode(DType type) {
  switch (type) {
    case DType::kFloat16:
      return 1;
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
      return 3;
    case DType::kFloat8E4M3:
      return 4;
  }
  return 0;
}

constexpr std::array kShapeFields = {
    "query_heads", "kv_heads", "key_dim",
    "value_dim",   "latent",   "kv_type (1 is float16, 2 bfloat16, 3 float32, 4 FP8)",
    "window.left"};

std::array<int32_t, kShapeFields.size()> ShapeOf(const AttentionConfig& config) {
  return {config.query_heads,
          config.kv_heads,
          config.key_dim,
          config.value_dim,
          config.latent ? 1 : 0,
          TypeCode(config.kv_type),
          std::max(config.window.left, -1)};
}

std::vector<int32_t> SortedLayers(const LayerGroup& group) {
  std::vector<int32_t> layers = group.layers;
  std::ranges::sort(layers);
  return layers;
}

std::string_view AsText(absl::Span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class Writer {
 public:
  void Bytes(absl::Span<const std::byte> bytes) {
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }
  template <typename Integer>
  void Number(Integer value) {
    Bytes(AsBytes(std::array{value}));
  }
  template <typename Values>
  void List(const Values& values) {
    Number(static_cast<uint32_t>(values.size()));
    Bytes(AsBytes(values));
  }
  std::vector<std::byte> Finish() {
    bytes_.resize(bytes_.size() + kChecksumBytes);
    return std::move(bytes_);
  }

 private:
  std::vector<std::byte> bytes_;
};

// Past the end it gives zeros and empty lists, and remembers.
class Reader {
 public:
  explicit Reader(absl::Span<const std::byte> bytes) : rest_(bytes) {}

  bool overran() const { return overran_; }
  bool at_end() const { return rest_.empty(); }

  absl::Span<const std::byte> Bytes(size_t count) {
    overran_ |= count > rest_.size();
    if (overran_) return {};
    const absl::Span<const std::byte> taken = rest_.first(count);
    rest_.remove_prefix(count);
    return taken;
  }
  template <typename Integer>
  Integer Number() {
    Integer value = 0;
    std::ranges::copy(Bytes(sizeof(value)), reinterpret_cast<std::byte*>(&value));
    return value;
  }
  std::string_view Text() { return AsText(Bytes(Number<uint32_t>())); }
  std::vector<int32_t> List() {
    const absl::Span<const std::byte> bytes = Bytes(Number<uint32_t>() * sizeof(int32_t));
    std::vector<int32_t> values(bytes.size() / sizeof(int32_t));
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(values.data()));
    return values;
  }

 private:
  absl::Span<const std::byte> rest_;
  bool overran_ = false;
};

absl::Status Malformed(std::string_view what) {
  return InvalidArgument("the export's description is malformed: %s; export it again", what);
}

absl::Status OfAnotherModel(const std::string& difference) {
  return InvalidArgument("the export is of another model: %s; import it into a cache like its own",
                         difference);
}

// Finds the cache's group with the same layers and shape.
absl::StatusOr<ExportedGroup> DecodeGroup(Reader& reader, const CacheOptions& options) {
  const std::vector<int32_t> layers = reader.List();
  std::array<int32_t, kShapeFields.size()> shape = {};
  for (int32_t& field : shape) field = reader.Number<int32_t>();
  const auto first_position = reader.Number<int32_t>();
  if (reader.overran() || layers.empty()) return Malformed("a group is incomplete");
  const auto found = std::ranges::find(options.groups, layers, SortedLayers);
  if (found == options.groups.end()) {
    return OfAnotherModel(absl::StrFormat(
        "it has a group of %d layers, from %d to %d, and the cache has no group of just those",
        layers.size(), layers.front(), layers.back()));
  }
  for (size_t field = 0; field < shape.size(); ++field) {
    if (const int32_t own = ShapeOf(found->config)[field]; own != shape[field]) {
      return OfAnotherModel(absl::StrFormat("its layer %d has %s %d, and the cache's has %d",
                                            layers.front(), kShapeFields[field], shape[field],
                                            own));
    }
  }
  return ExportedGroup{static_cast<int32_t>(found - options.groups.begin()), first_position};
}

absl::Status DecodeGroups(Reader& reader, const CacheOptions& options, Description& description) {
  if (const auto groups = reader.Number<uint32_t>(); groups != options.groups.size()) {
    return OfAnotherModel(absl::StrFormat("it has %d layer groups, and the cache has %d", groups,
                                          options.groups.size()));
  }
  while (description.groups.size() < options.groups.size()) {
    QUIRE_ASSIGN_OR_RETURN(const ExportedGroup group, DecodeGroup(reader, options));
    if (std::ranges::count(description.groups, group.group, &ExportedGroup::group) > 0) {
      return Malformed("a group is listed twice");
    }
    description.groups.push_back(group);
  }
  return absl::OkStatus();
}

absl::Status CheckFits(const Description& description, const CacheOptions& options) {
  if (std::ssize(description.tokens) > options.max_sequence_length) {
    return InvalidArgument("the export has %d tokens, but max_sequence_length is %d; raise it",
                           description.tokens.size(), options.max_sequence_length);
  }
  const auto length = static_cast<int32_t>(description.tokens.size());
  for (const auto& [group, first] : description.groups) {
    if (first < 0 || first > FirstVisible(options.groups[group].config, length)) {
      return Malformed("a group lacks rows that the next token sees");
    }
  }
  if (description.salt.size() > kMaxExportedSaltBytes) return Malformed("the salt is too long");
  const absl::Status content =
      ValidateContent(description.content, std::numeric_limits<int32_t>::max());
  return content.ok() ? content : Malformed(std::string(content.message()));
}

}  // namespace

BlockSequence::BlockSequence(const Description& description, const CacheOptions& options)
    : length_(static_cast<int32_t>(description.tokens.size())) {
  for (const auto& [group, first] : description.groups) {
    const LayerGroup& spec = options.groups[group];
    const size_t token_bytes = spec.layers.size() * RowBytes(spec.config);
    const auto block_tokens = static_cast<int32_t>(std::max<size_t>(kBlockBytes / token_bytes, 1));
    if (first == length_) continue;
    left_.insert(left_.begin(), {group, first, block_tokens, token_bytes});
    largest_bytes_ = std::max(largest_bytes_, block_tokens * token_bytes);
    bytes_ +=
        (length_ - first) * token_bytes + PagesFor(length_ - first, block_tokens) * kChecksumBytes;
  }
}

std::optional<Block> BlockSequence::Next() {
  if (left_.empty()) return std::nullopt;
  Range& range = left_.back();
  const int32_t tokens = std::min(range.block_tokens, length_ - range.begin);
  const Block block = {range.group, range.begin, range.begin + tokens, tokens * range.token_bytes};
  range.begin = block.end;
  if (block.end == length_) left_.pop_back();
  return block;
}

uint64_t BlockSequence::TotalBytes(size_t description_bytes) const {
  return kPreambleBytes + description_bytes + 2 * kChecksumBytes + bytes_;
}

void ChecksumChain::Seal(absl::Span<std::byte> record) {
  last_ = Checksum(record.first(record.size() - kChecksumBytes), last_);
  std::memcpy(record.last(kChecksumBytes).data(), &last_, kChecksumBytes);
}

bool ChecksumChain::Verify(absl::Span<const std::byte> record) {
  last_ = Checksum(record.first(record.size() - kChecksumBytes), last_);
  return std::memcmp(record.last(kChecksumBytes).data(), &last_, kChecksumBytes) == 0;
}

std::vector<std::byte> EncodePreamble(const Preamble& preamble) {
  Writer writer;
  writer.Bytes(AsBytes(kMagic));
  writer.Number(kVersion);
  writer.Number(preamble.description_bytes);
  writer.Number(preamble.total_bytes);
  return writer.Finish();
}

std::vector<std::byte> EncodeDescription(const Description& description,
                                         const CacheOptions& options) {
  Writer writer;
  writer.Number(static_cast<uint32_t>(description.groups.size()));
  for (const auto& [group, first_position] : description.groups) {
    writer.List(SortedLayers(options.groups[group]));
    writer.Bytes(AsBytes(ShapeOf(options.groups[group].config)));
    writer.Number(first_position);
  }
  writer.List(description.salt);
  writer.Number(description.adapter);
  writer.Number(description.settings.numbers);
  writer.Number(description.settings.arrays);
  writer.Number(description.shared_end);
  writer.Number(static_cast<uint32_t>(description.content.size()));
  for (const Content& item : description.content) {
    writer.Number(item.position);
    writer.Number(item.length);
    writer.List(item.digest);
  }
  writer.List(description.tokens);
  return writer.Finish();
}

absl::Status CheckMagic(absl::Span<const std::byte> start) {
  const std::string_view found = AsText(start).substr(0, kMagic.size());
  if (kMagic.starts_with(found)) return absl::OkStatus();
  return InvalidArgument(
      "this is not an export: it begins with \"%s\", and not \"%s\"; if it was compressed or "
      "encoded as text, undo that first",
      absl::CHexEscape(std::string(found)), kMagic);
}

absl::StatusOr<Preamble> DecodePreamble(absl::Span<const std::byte> bytes,
                                        const CacheOptions& options) {
  Reader reader(bytes.subspan(kMagic.size()));
  if (const auto version = reader.Number<uint32_t>(); version != kVersion) {
    return InvalidArgument(
        "the export has version %d, but this release reads version %d; import it with a later one",
        version, kVersion);
  }
  const Preamble preamble = {.description_bytes = reader.Number<uint32_t>(),
                             .total_bytes = reader.Number<uint64_t>()};
  if (preamble.description_bytes >
      kMaxDescriptionBytesBesideTokens + options.max_sequence_length * sizeof(TokenId)) {
    return InvalidArgument(
        "the export describes its tokens in %d bytes, too many for max_sequence_length %d; raise "
        "it",
        preamble.description_bytes, options.max_sequence_length);
  }
  return preamble;
}

absl::StatusOr<Description> DecodeDescription(absl::Span<const std::byte> bytes,
                                              const CacheOptions& options) {
  Reader reader(bytes);
  Description description;
  QUIRE_RETURN_IF_ERROR(DecodeGroups(reader, options, description));
  description.salt = reader.Text();
  description.adapter = reader.Number<uint64_t>();
  description.settings = {reader.Number<uint64_t>(), reader.Number<uint64_t>()};
  description.shared_end = reader.Number<int32_t>();
  for (auto items = reader.Number<uint32_t>(); items > 0 && !reader.overran(); --items) {
    description.content.push_back(
        {reader.Number<int32_t>(), reader.Number<int32_t>(), reader.Text()});
  }
  description.tokens = reader.List();
  if (reader.overran() || !reader.at_end()) return Malformed("its fields do not fill it");
  QUIRE_RETURN_IF_ERROR(CheckFits(description, options));
  return description;
}

}  // namespace quire
