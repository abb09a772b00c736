target_sources(quire_backend PRIVATE cuda/arguments.cc cuda/cuda_backend.cc cuda/cuda_plan.cc
                                     cuda/direct.cc cuda/fault_record.cc cuda/selection.cc
                                     cuda/tensor_maps.cc cuda/workspace.cc)
