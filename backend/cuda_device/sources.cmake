target_sources(quire_backend PRIVATE cuda_device/cuda_device.cc cuda_device/driver.cc
                                     cuda_device/runtime.cc)
target_link_libraries(quire_backend PRIVATE quire::cuda_kernels CUDA::cudart_static ${CMAKE_DL_LIBS})

# Its own target, because CMake before 3.25.2 cannot ask nvcc for C++20.
add_library(quire_scatter OBJECT cuda_device/scatter.cu)
set_target_properties(quire_scatter PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF)
target_compile_options(quire_scatter PRIVATE ${QUIRE_CUDA_TARGETS})
target_include_directories(quire_scatter PRIVATE ${PROJECT_SOURCE_DIR})
target_sources(quire_backend PRIVATE $<TARGET_OBJECTS:quire_scatter>)
