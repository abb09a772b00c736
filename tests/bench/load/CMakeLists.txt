quire_test(load_test
  SOURCES direct_test.cc engine_test.cc mock_target.cc trace_test.cc
  LIBRARIES quire::load quire::util)
