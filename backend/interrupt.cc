#include "quire/interrupt.h"

#include <utility>

namespace quire {
namespace {

thread_local const InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> is_wanted)
    : is_wanted_(std::move(is_wanted)), outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool InterruptScope::IsWanted() { return innermost != nullptr && innermost->is_wanted_(); }

}  // namespace quire
