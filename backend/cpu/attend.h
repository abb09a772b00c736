// Runs one layer of a scheduled batch.

#pragma once

#include "absl/status/status.h"
#include "backend/cpu/schedule.h"
#include "kernels/cpu/thread_pool.h"
#include "quire/types.h"

namespace quire::cpu {

// REQUIRES: `pool` has the threads that `schedule` was made for.
absl::Status Attend(const Schedule& schedule, const AttendArgs& args, ThreadPool& pool);

}  // namespace quire::cpu
