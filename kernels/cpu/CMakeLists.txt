find_package(hwy REQUIRED)

quire_library(cpu_kernels
  SOURCES row_block.cc rows.cc simd.cc thread_pool.cc
  PRIVATE hwy::hwy Threads::Threads)
# Without -fno-trapping-math, GCC does not vectorise the selections in element.h.
target_compile_options(quire_cpu_kernels PRIVATE -O3 -fno-trapping-math)
