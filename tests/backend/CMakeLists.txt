quire_test(conformance_test SOURCES conformance_test.cc LIBRARIES quire::conformance)
