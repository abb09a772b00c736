quire_test(harness_test
  SOURCES roofline_test.cc runner_test.cc workload_test.cc
  LIBRARIES quire::harness)
