target_sources(
  quire_backend
  PRIVATE cuda/arguments.cc cuda/cuda_backend.cc cuda/dense_plan.cc cuda/direct.cc
          cuda/fault_record.cc cuda/selection.cc cuda/target.cc cuda/tensor_maps.cc
          cuda/token_plan.cc cuda/token_shares.cc cuda/workspace.cc)
