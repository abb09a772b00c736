quire_library(backend
  SOURCES batch_validation.cc checked_backend.cc config_validation.cc cuda/support.cc device.cc
          dtype.cc feature_table.cc host_batch.cc host_device.cc interrupt.cc kv_format.cc
          numeric.cc registry.cc validation.cc reference/exact_row.cc
          reference/reference_backend.cc reference/top_keys.cc
  PUBLIC absl::status absl::statusor absl::str_format absl::strings Threads::Threads)
target_compile_features(quire_backend INTERFACE cxx_std_20)
# Every check of a kernel spends its time in these two files' loops.
set_source_files_properties(numeric.cc reference/exact_row.cc PROPERTIES COMPILE_OPTIONS -O3)

include(cpu/sources.cmake)
if(QUIRE_HAVE_CUDA)
  include(cuda_device/sources.cmake)
  include(cuda/sources.cmake)
else()
  target_sources(quire_backend PRIVATE no_cuda.cc)
  set_source_files_properties(cuda/support.cc PROPERTIES COMPILE_DEFINITIONS QUIRE_NO_CUDA)
endif()
