quire_test(proto_test SOURCES address_test.cc LIBRARIES quire::proto)
