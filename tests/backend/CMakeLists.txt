quire_test(conformance_test SOURCES conformance_test.cc LIBRARIES quire::conformance)
quire_test(backend_test
  SOURCES device_test.cc exact_row_test.cc features_test.cc numeric_test.cc registry_test.cc
          sparse_test.cc validation_test.cc
  LIBRARIES quire::backend)
