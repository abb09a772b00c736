quire_test(client_test
  SOURCES client_test.cc
  LIBRARIES quire::client quire::server quire::service_testing)
