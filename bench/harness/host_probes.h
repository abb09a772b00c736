// A CPU's yardsticks for a roofline, with the vector instructions that the cpu backend uses.

#pragma once

#include <cstddef>

#include "kernels/cpu/thread_pool.h"

namespace quire {

// Reads `bytes` once and does nothing else. REQUIRES: `data` is aligned to 64 bytes.
void ReadOnHost(cpu::ThreadPool& pool, const void* data, size_t bytes);

// Keeps every thread's fp32 multiply-add units busy for `rounds`, and returns the FLOPs done.
double MultiplyOnHost(cpu::ThreadPool& pool, int rounds);

}  // namespace quire
