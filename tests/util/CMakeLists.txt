quire_test(util_test SOURCES util_test.cc LIBRARIES quire::util)
