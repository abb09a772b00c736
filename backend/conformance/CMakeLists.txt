set(case_tables bad_batch_cases.cc cache_cases.cc cases.cc literal_cases.cc memory_cases.cc
    merge_cases.cc number_cases.cc option_cases.cc options.cc plan_cases.cc register.cc
    shape_cases.cc smoke_cases.cc step_cases.cc)
quire_library(conformance
  SOURCES ${case_tables} contents.cc harness.cc judge.cc paging.cc pool.cc row_tensor.cc
          scenario.cc trial.cc
  PUBLIC quire::backend GTest::gtest)
# Tables of cases are slow to optimise and gain nothing from it.
set_source_files_properties(${case_tables} PROPERTIES COMPILE_OPTIONS -O0)
