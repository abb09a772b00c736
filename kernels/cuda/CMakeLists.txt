# CMake 3.25.2 is the first to know these.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

option(QUIRE_CUDA_ALL_CARDS "Compile for every card in arch.h, and not only sm_80 and sm_90a" ON)

set(hopper_sources indexer/sm90_indexer.cu latent/sm90_latent.cu prefill/sm90_prefill.cu
                   probes/sm90_matrix_probe.cu sparse/sm90_sparse.cu stream/gqa_stream.cu
                   stream/latent_stream.cu)
set(portable_sources cache/cache_kernels.cu decode/gqa_decode.cu indexer/sm80_indexer.cu
                     latent/latent_decode.cu merge/merge_pair.cu merge/merge_parts.cu
                     planner/planner.cu prefill/sm80_prefill.cu probes/probes.cu
                     sparse/merge_sparse.cu sparse/sm80_sparse.cu)
quire_library(cuda_kernels SOURCES launch.cc ${hopper_sources} ${portable_sources}
              PUBLIC CUDA::cudart_static)

# A card without machine code of its own has the driver compile the PTX.
set(hopper "-gencode=arch=compute_90a,code=sm_90a")
if(QUIRE_CUDA_ALL_CARDS)
  set(blackwell "sm_100,sm_120,")
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    set(blackwell "")
  endif()
  set(portable ${hopper} "-gencode=arch=compute_80,code=sm_80" "-gencode=arch=compute_89,code=sm_89"
               "-gencode=arch=compute_90,code=[${blackwell}compute_90]")
else()
  set(portable ${hopper} "-gencode=arch=compute_80,code=[sm_80,compute_80]")
endif()
set(QUIRE_CUDA_TARGETS "${portable}" PARENT_SCOPE)
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS ${hopper})
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${portable}")
# The planner's floats are only estimates.
set_property(SOURCE planner/planner.cu APPEND PROPERTY COMPILE_OPTIONS --use_fast_math)
target_compile_options(quire_cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v>)

# Register use is tuned to one ptxas. Under another, a spill is slow but no reason to have no build.
set(severity warning)
if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^13\\.0\\.")
  set(severity error)
endif()
set(launcher ${CMAKE_CURRENT_SOURCE_DIR}/check_ptxas.sh ${severity} ${CMAKE_CXX_COMPILER_LAUNCHER})
set_target_properties(quire_cuda_kernels PROPERTIES CUDA_ARCHITECTURES OFF
                                                    CUDA_COMPILER_LAUNCHER "${launcher}")
