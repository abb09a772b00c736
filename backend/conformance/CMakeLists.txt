set(case_tables bad_batch_cases.cc cache_cases.cc cases.cc fp8_output_cases.cc key_range_cases.cc
    large_shape_cases.cc literal_cases.cc memory_cases.cc merge_cases.cc number_cases.cc
    option_cases.cc options.cc packed_cases.cc plan_cases.cc register.cc selection_cases.cc
    shape_cases.cc smoke_cases.cc step_cases.cc top_keys_cases.cc)
quire_library(conformance
  SOURCES ${case_tables} batch_trial.cc cache_checks.cc contents.cc harness.cc index_contents.cc
          index_trial.cc judge.cc key_ranges.cc list_upload.cc lists.cc paging.cc pool.cc
          row_tensor.cc scenario.cc trial.cc
  PUBLIC quire::backend GTest::gtest)
# Tables of cases are slow to optimise and gain nothing from it.
set_source_files_properties(${case_tables} PROPERTIES COMPILE_OPTIONS -O0)
