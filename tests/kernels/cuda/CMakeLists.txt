quire_test(cuda_index_test SOURCES index_maps_test.cc LIBRARIES quire::backend)
if(QUIRE_HAVE_CUDA)
  quire_test(cuda_planner_test SOURCES host_plan.cc planner_test.cc selection_test.cc
             LIBRARIES quire::backend)
endif()
