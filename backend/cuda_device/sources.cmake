target_sources(quire_backend PRIVATE cuda_device/cuda_device.cc cuda_device/driver.cc
                                     cuda_device/runtime.cc)
target_link_libraries(quire_backend PRIVATE quire::cuda_kernels CUDA::cudart_static ${CMAKE_DL_LIBS})
