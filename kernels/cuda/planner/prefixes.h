// Turns the survey's tree of common pages into groups, one level at a time. A group's queries
// become one job over the keys that all its members share, and each member keeps only the rest.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/planner/step.h"
#include "kernels/cuda/planner/survey.h"

namespace quire::cuda {

// A group must save reading this many keys, to pay for the merge.
inline constexpr int32_t kMinSavedKeys = 4096;

template <typename Block>
class PrefixGroups {
 public:
  QUIRE_PORTABLE explicit PrefixGroups(Step<Block>& step)
      : step_(step), count_(step.params.batch.sequences), all_(step.tables.candidates) {}

  // Adds the groups' jobs. REQUIRES: the candidates have the survey's findings.
  QUIRE_PORTABLE void Form() {
    Block& block = step_.block;
    for (int level = 0; level < kPrefixLevels; ++level) {
      if (block.Sum(count_, [&](int32_t s) { return FindRoot(s) ? 1 : 0; }) == 0) break;
      block.ForEach(count_, [&](int32_t s) { Offer(s); });
      block.ForEach(count_, [&](int32_t s) { TakeSeat(s); });
      const Demand more = block.Scan(
          count_, [&](int32_t s) { return DemandOf(s); },
          [&](int32_t s, const Demand& before) { AddJob(s, used_ + before); });
      if (more.jobs == 0) break;
      block.ForEach(count_, [&](int32_t s) { Join(s); });
      step_.jobs += block.Sum(count_, [&](int32_t s) { return all_[s].job == kNone ? 0 : 1; });
      used_ = used_ + more;
    }
  }

 private:
  static constexpr int kIndexBits = 10;
  static_assert(kMaxSharingSequences <= 1 << kIndexBits);

  struct Demand {
    int32_t jobs;
    int32_t queries;
    int32_t results;  // Queries that leave a partial result, once for each.

    QUIRE_PORTABLE Demand operator+(const Demand& other) const {
      return {jobs + other.jobs, queries + other.queries, results + other.results};
    }
  };

  // Climbs the tree as far as the next few keys stay the same. Returns whether it got anywhere.
  QUIRE_PORTABLE bool FindRoot(int32_t s) const {
    Candidate& own = all_[s];
    const int32_t start = step_.tables.jobs[s].keys.begin;
    int32_t reach = SharableKeys(step_.params, step_.tables.sequences[s]);
    int32_t root = reach >= start + kMinPrefixKeys ? s : kNone;
    for (; root != kNone && all_[root].common >= start + kMinPrefixKeys; root = all_[root].parent) {
      reach = Min(reach, all_[root].common);
    }
    own.root = root;
    own.q_len = step_.tables.sequences[s].q_len;
    own.start = start;
    own.reach = reach - step_.params.narrow.tile_keys.Remainder(reach);
    own.best_offer = own.queries = 0;
    own.leader = own.job = kNone;
    return root != kNone && root != s;
  }

  // Calls visit(t, its Peer, whether it could be in a group with `own`) for sequences in order.
  // There is no branch, so that many reads are in flight.
  template <typename Visit>
  QUIRE_PORTABLE void ForEachPeer(const Candidate& own, Visit visit) const {
    const int32_t root = own.root;
    const int32_t start = own.start;
    QUIRE_UNROLL(8)
    for (int32_t t = root; t < count_; ++t) {
      const Peer other = all_[t];  // NOLINT(cppcoreguidelines-slicing)
      visit(t, other, ((other.root ^ root) | (other.start ^ start)) == 0);
    }
  }

  // Proposes that the prefix end where this sequence parts from the others. The offer that saves
  // most wins. It may leave out up to a quarter of the peers, so that an odd request costs only
  // itself, but a system prompt is not given up for one of the documents behind it.
  QUIRE_PORTABLE void Offer(int32_t s) const {
    Candidate& own = all_[s];
    if (own.root == kNone) return;
    const int32_t reach = own.reach;
    int32_t leader = s;
    int32_t peers = 0;
    int32_t members = 0;
    ForEachPeer(own, [&](int32_t t, const Peer& other, bool is_peer) {
      const bool reaches = other.reach >= reach;
      leader = is_peer ? Min(leader, t) : leader;
      peers += is_peer ? 1 : 0;
      members += is_peer && reaches ? 1 : 0;
    });
    own.leader = leader;
    const int64_t saved = int64_t{members - 1} * (reach - own.start);
    if (saved < kMinSavedKeys || 4 * members < 3 * peers) return;
    const int32_t worth = ClampLength(saved / kMinPrefixKeys, INT32_MAX >> kIndexBits);
    Block::Raise(&all_[leader].best_offer, (worth << kIndexBits) | s);
  }

  // The sequence whose offer won, and whose table the group reads. kNone if there was no offer.
  QUIRE_PORTABLE int32_t WinnerOf(int32_t leader) const {
    const int32_t offer = leader == kNone ? 0 : all_[leader].best_offer;
    return offer == 0 ? kNone : offer & ((1 << kIndexBits) - 1);
  }

  // Seats follow the batch's order, so that results repeat.
  QUIRE_PORTABLE void TakeSeat(int32_t s) const {
    Candidate& own = all_[s];
    const int32_t winner = WinnerOf(own.leader);
    if (winner == kNone) return;
    const int32_t end = all_[winner].reach;
    int32_t queries = 0;
    int32_t before = 0;
    ForEachPeer(own, [&](int32_t t, const Peer& other, bool is_peer) {
      before = t == s ? queries : before;
      queries += is_peer && other.reach >= end ? other.q_len : 0;
    });
    own.first_query = before;
    if (own.leader == s) own.queries = queries;
  }

  // In their first group, the members' own jobs become partial too.
  QUIRE_PORTABLE Demand DemandOf(int32_t s) const {
    const int32_t queries = all_[s].queries;
    return {queries > 0 ? 1 : 0, queries, all_[s].start == 0 ? 2 * queries : queries};
  }

  // Groups are taken in order until the workspace is full.
  QUIRE_PORTABLE void AddJob(int32_t s, const Demand& before) const {
    const Shape& shape = step_.params.shape;
    const Demand after = before + DemandOf(s);
    const int64_t partial_rows = int64_t{after.results} * shape.kv_heads * shape.group.value();
    Candidate& own = all_[s];
    if (own.queries == 0 || after.jobs > count_ || partial_rows > step_.params.prefix_rows) return;
    const int32_t rows = own.queries * shape.group.value();
    const int32_t winner = WinnerOf(s);
    own.job = count_ + before.jobs;
    step_.tables.jobs[own.job] = {
        .sequence = winner,
        .shared_queries = before.queries,
        .rows = rows,
        .keys = {own.start, all_[winner].reach},
        .is_wide = step_.params.wide.blocks > 0 && rows > step_.params.narrow.best_rows,
        .is_partial = true};
  }

  QUIRE_PORTABLE void Join(int32_t s) const {
    const Candidate& own = all_[s];
    const int32_t job = own.leader == kNone ? kNone : all_[own.leader].job;
    if (job == kNone) return;
    const Job& group = step_.tables.jobs[job];
    if (own.reach < group.keys.end) return;
    Membership& membership = step_.tables.memberships[s];
    membership.seats[membership.levels++] = {job, own.first_query};
    step_.tables.jobs[s].keys.begin = group.keys.end;
    step_.tables.jobs[s].is_partial = true;
    step_.tables.jobs[s].is_wide = false;
    if (!step_.is_first()) return;
    const Sequence& sequence = step_.tables.sequences[s];
    Query* queries = step_.params.work.shared_queries + group.shared_queries + own.first_query;
    for (int32_t i = 0; i < sequence.q_len; ++i) queries[i] = QueryOf(sequence, i);
  }

  Step<Block>& step_;
  int32_t count_;
  Candidate* all_;
  Demand used_ = {};
};

// Returns how many jobs there then are. It takes no Step by value, since nvcc 13.0 mistakes a
// struct that begins with the address of a kernel's arguments for those arguments.
template <typename Block>
QUIRE_PORTABLE_COLD int32_t FormGroups(const PlannerParams& params, Block block, Totals& totals,
                                       char* tables, int32_t number) {
  Step<Block> step = BeginStep(params, block, totals, tables, number);
  PrefixGroups<Block>(step).Form();
  return step.jobs;
}

}  // namespace quire::cuda
