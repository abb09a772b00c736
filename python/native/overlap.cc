#include "python/native/overlap.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>

namespace quire::python {
namespace {

// The addresses of a tensor's lowest and highest byte. An empty tensor's `last` is below `first`.
struct Bounds {
  int64_t first;
  int64_t last;
};

Bounds BoundsOf(const Tensor& tensor) {
  const int64_t size = SizeOf(tensor.type);
  const auto address = reinterpret_cast<int64_t>(tensor.data);
  Bounds bounds = {address, address + size - 1};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape.at(axis) == 0) return {0, -1};
    const int64_t reach = (tensor.shape.at(axis) - 1) * tensor.strides.at(axis) * size;
    (reach < 0 ? bounds.first : bounds.last) += reach;
  }
  return bounds;
}

// For each stride in bytes, longest first, how many steps of it may be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

void AddSteps(const Tensor& tensor, Steps& steps) {
  const int64_t size = SizeOf(tensor.type);
  steps[1] += size - 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t stride = std::abs(tensor.strides.at(axis)) * size;
    if (stride != 0) steps[stride] += tensor.shape.at(axis) - 1;
  }
}

// Whether some of the steps from `next` on, which cover `reach` in all, add up to `distance`.
// Slices of one array leave two or three counts to try for each stride. Other views might leave
// very many, so they are taken to overlap once `tries` has run out.
bool AddsUp(Steps::const_iterator next, int64_t reach, int64_t distance, int64_t& tries) {
  if (distance == 0 || --tries < 0) return true;
  const auto [stride, count] = *next;
  const int64_t rest = reach - stride * count;
  for (int64_t taken = std::min(count, distance / stride);
       taken >= 0 && distance - taken * stride <= rest; --taken) {
    if (AddsUp(std::next(next), rest, distance - taken * stride, tries)) return true;
  }
  return false;
}

// They share a byte if steps up from the lowest byte of one meet steps down from the highest byte
// of the other.
bool Overlap(const Tensor& one, Bounds ours, const Tensor& other) {
  const Bounds theirs = BoundsOf(other);
  if (std::min(ours.last, theirs.last) < std::max(ours.first, theirs.first)) return false;
  Steps steps;
  AddSteps(one, steps);
  AddSteps(other, steps);
  int64_t tries = int64_t{1} << 20;
  const int64_t reach = (ours.last - ours.first) + (theirs.last - theirs.first);
  return AddsUp(steps.begin(), reach, theirs.last - ours.first, tries);
}

}  // namespace

bool AreSame(const Tensor* first, const Tensor* second) {
  if (first == nullptr || second == nullptr) return first == second;
  return first->data == second->data && first->type == second->type &&
         first->shape == second->shape && first->strides == second->strides;
}

void RefuseOverlap(const Arguments& arguments, std::initializer_list<std::string_view> written,
                   std::initializer_list<NamePair> may_be_same) {
  for (const std::string_view name : written) {
    const Tensor* target = arguments.Find(name);
    if (target == nullptr) continue;
    const Bounds bounds = BoundsOf(*target);
    for (const Tensor& other : arguments.tensors()) {
      if (&other == target || !Overlap(*target, bounds, other)) continue;
      const bool allowed = std::ranges::any_of(may_be_same, [&](const NamePair& pair) {
        return pair == NamePair(name, other.name) || pair == NamePair(other.name, name);
      });
      if (allowed && AreSame(target, &other)) continue;
      Refuse(name, " shares memory with ", other.name, ", but the call writes to ", name,
             "; give each its own");
    }
  }
}

}  // namespace quire::python
