quire_test(kv_cache_test
  SOURCES checked_cache.cc lazy_backend.cc paged_kv_cache_test.cc property_test.cc
  LIBRARIES quire::kv_cache)
