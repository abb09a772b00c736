// The plan that runs TopKeys. Each query token is a task, which streams its keys past a BestKeys.

#pragma once

#include <cstddef>
#include <memory>

#include "backend/cpu/schedule.h"
#include "kernels/cpu/thread_pool.h"
#include "quire/backend.h"

namespace quire::cpu {

size_t IndexWorkspaceBytes(const PlanSpec& spec);

// `pool` must outlive the plan.
std::unique_ptr<Plan> MakeIndexPlan(const PlanSpec& spec, Workspace workspace, ThreadPool& pool);

}  // namespace quire::cpu
