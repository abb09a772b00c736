find_package(hwy REQUIRED)

quire_library(cpu_kernels
  SOURCES best_keys.cc pair_unit.cc row_block.cc rows.cc simd.cc thread_pool.cc
  PRIVATE hwy::hwy Threads::Threads)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_sources(quire_cpu_kernels PRIVATE x86_pair_units.cc)
  set_source_files_properties(x86_pair_units.cc PROPERTIES COMPILE_OPTIONS -mavx512bf16)
endif()
# Without -fno-trapping-math, GCC does not vectorise the selections in element.h.
target_compile_options(quire_cpu_kernels PRIVATE -O3 -fno-trapping-math)
