quire_test(cuda_index_test SOURCES index_maps_test.cc LIBRARIES quire::backend)
if(QUIRE_HAVE_CUDA)
  quire_test(cuda_planner_test SOURCES host_plan.cc planner_test.cc rehearsal.cc selection_test.cc
                                       token_shares_test.cc
             LIBRARIES quire::backend)
  # It runs the survey for hundreds of batches, a thread at a time.
  set_source_files_properties(host_plan.cc PROPERTIES COMPILE_OPTIONS -O1)
endif()
