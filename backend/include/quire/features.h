// What a backend computes beyond plain attention. A backend from CreateBackend is never called with
// an argument that needs a feature it has not declared: the call is Unimplemented, and names it.

#pragma once

#include <cstdint>
#include <initializer_list>

namespace quire {

enum class Feature : uint8_t {
  kWindow,           // AttentionConfig::window
  kLatent,           // AttentionConfig::latent
  kBatchInvariance,  // AttentionConfig::batch_invariant
  kQueryLengths,     // Batch::q_lens
  kKeyStarts,        // Batch::kv_starts
  kSlotTable,        // PageTable::holds_slots
  kTreeMask,         // Batch::tree_mask
  kContextShard,     // Batch::shard
  kSoftCap,          // AttendArgs::soft_cap
  kSinks,            // AttendArgs::sinks
  kAlibi,            // AttendArgs::alibi_slopes
  kAppend,           // AttendArgs::append
  kTreeDepths,       // A tree mask with a window or ALiBi, which then follow each draft's depth.
  kKeysBeyondLimit,  // A sequence that is longer than BatchLimits::max_kv_len.
  kKeyRanges,        // Batch::key_ranges
  kSelection,        // AttentionConfig::selection, and what AttendArgs has for it
  kPackedFormats,    // AttentionConfig::kv_format
  kTopKeys,          // Plan::TopKeys
  kFp8Output,        // AttendArgs::output_scale
};

class FeatureSet {
 public:
  constexpr FeatureSet(std::initializer_list<Feature> features = {}) {
    for (const Feature feature : features) bits_ |= BitOf(feature);
  }

  constexpr bool contains(Feature feature) const { return (bits_ & BitOf(feature)) != 0; }
  constexpr bool empty() const { return bits_ == 0; }

  friend constexpr FeatureSet operator+(FeatureSet set, FeatureSet more) {
    set.bits_ |= more.bits_;
    return set;
  }
  friend constexpr FeatureSet operator-(FeatureSet set, FeatureSet less) {
    set.bits_ &= ~less.bits_;
    return set;
  }
  friend bool operator==(FeatureSet, FeatureSet) = default;

 private:
  static constexpr uint64_t BitOf(Feature feature) {
    return uint64_t{1} << static_cast<int>(feature);
  }

  uint64_t bits_ = 0;
};

// What a backend that declares nothing is called with. It never grows, so no backend is handed an
// argument that was added after it was written.
inline constexpr FeatureSet kDefaultFeatures = {
    Feature::kWindow,    Feature::kLatent,    Feature::kBatchInvariance, Feature::kQueryLengths,
    Feature::kKeyStarts, Feature::kSlotTable, Feature::kTreeMask,        Feature::kContextShard,
    Feature::kSoftCap,   Feature::kSinks,     Feature::kAlibi,           Feature::kAppend};

}  // namespace quire
