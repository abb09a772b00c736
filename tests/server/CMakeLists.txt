quire_library(service_testing
  SOURCES checked_client.cc fixture.cc local_session.cc test_backend.cc unruly_clients.cc
  PUBLIC quire::client_session quire::service GTest::gmock)
target_compile_options(quire_service_testing PRIVATE -O0)

quire_test(service_test
  SOURCES region_test.cc session_test.cc sharing_test.cc soak_test.cc stateless_test.cc
          tokens_test.cc
  LIBRARIES quire::service_testing)
