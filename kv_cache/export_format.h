// The bytes of an exported sequence, as docs/export-format.md gives them: a preamble, a description
// and blocks of rows. Each of these records ends in a checksum, whose seed is the one before it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kv_cache/page_namer.h"
#include "quire/kv_cache_types.h"

namespace quire {

inline constexpr size_t kChecksumBytes = 8;
inline constexpr size_t kPreambleBytes = 24;  // Like every size here, without the checksum.
inline constexpr size_t kMaxExportedSaltBytes = 4096;

struct Preamble {
  uint32_t description_bytes = 0;
  uint64_t total_bytes = 0;  // The exception: all that the stream has.
};

struct ExportedGroup {
  int32_t group = 0;  // The index of its layers in this cache. Not stored.
  int32_t first_position = 0;
};

// All that an export says apart from its rows. It views the memory that it was made from.
struct Description {
  std::vector<ExportedGroup> groups;  // In the order of the stream.
  std::string_view salt;
  uint64_t adapter = 0;
  Settings settings;
  int32_t shared_end = 0;
  std::vector<Content> content;
  std::vector<TokenId> tokens;
};

// Positions begin .. end - 1 of one group: all their rows in its first layer, then in its next.
struct Block {
  int32_t group = 0;
  int32_t begin = 0;
  int32_t end = 0;
  size_t bytes = 0;
};

// The blocks of one export, in order.
class BlockSequence {
 public:
  BlockSequence() = default;
  BlockSequence(const Description& description, const CacheOptions& options);

  std::optional<Block> Next();
  size_t largest_bytes() const { return largest_bytes_; }
  uint64_t TotalBytes(size_t description_bytes) const;

 private:
  struct Range {
    int32_t group = 0;
    int32_t begin = 0;
    int32_t block_tokens = 0;
    size_t token_bytes = 0;
  };

  std::vector<Range> left_;  // The last comes first.
  int32_t length_ = 0;
  size_t largest_bytes_ = 0;
  uint64_t bytes_ = 0;  // Of all blocks, with their checksums.
};

// The checksums of one stream. A record is passed with the room for its checksum.
class ChecksumChain {
 public:
  void Seal(absl::Span<std::byte> record);
  bool Verify(absl::Span<const std::byte> record);

 private:
  uint64_t last_ = 0;
};

// Both leave room for the checksum.
std::vector<std::byte> EncodePreamble(const Preamble& preamble);
std::vector<std::byte> EncodeDescription(const Description& description,
                                         const CacheOptions& options);

// Judges as much of a stream's first bytes as there is.
absl::Status CheckMagic(absl::Span<const std::byte> start);
// These refuse what a cache with `options` cannot take. REQUIRES: the checksum was verified.
absl::StatusOr<Preamble> DecodePreamble(absl::Span<const std::byte> bytes,
                                        const CacheOptions& options);
absl::StatusOr<Description> DecodeDescription(absl::Span<const std::byte> bytes,
                                              const CacheOptions& options);

}  // namespace quire
