quire_library(service_testing
  SOURCES checked_client.cc fixture.cc local_session.cc unruly_clients.cc
  PUBLIC quire::client_session quire::service quire::test_backend GTest::gmock)
target_compile_options(quire_service_testing PRIVATE -O0)

quire_test(service_test
  SOURCES memory_test.cc moves_test.cc region_test.cc session_test.cc sharing_test.cc
          soak_test.cc stateless_test.cc tokens_test.cc
  LIBRARIES quire::service_testing)

# The program with one more backend, for tests/cli/test_serve.py.
if(TARGET quire)
  add_executable(quire_with_faults faulty_backend.cc $<TARGET_OBJECTS:quire>)
  get_target_property(libraries quire LINK_LIBRARIES)
  list(FILTER libraries INCLUDE REGEX "^quire::")
  target_link_libraries(quire_with_faults PRIVATE quire::service_testing ${libraries})
endif()
