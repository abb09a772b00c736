# The service's tests use it too.
quire_library(test_backend SOURCES test_backend.cc PUBLIC quire::backend)
target_compile_options(quire_test_backend PRIVATE -O0)

quire_test(kv_cache_test
  SOURCES checked_cache.cc moving_test.cc paged_kv_cache_test.cc property_test.cc ranges_test.cc
          sharing_test.cc
  LIBRARIES quire::kv_cache quire::test_backend)
target_compile_definitions(kv_cache_test PRIVATE QUIRE_EXPORTS="${CMAKE_CURRENT_SOURCE_DIR}/exports")
