quire_library(kv_cache
  SOURCES block_manager.cc block_prefixes.cc block_steps.cc cache_core.cc cache_options.cc
          draft_tree.cc export_format.cc hashes.cc page_copier.cc page_memory.cc page_namer.cc
          page_pool.cc page_store.cc paged_kv_cache.cc pinned_pool.cc sequence_stream.cc
          staging_ring.cc step_ranges.cc step_record.cc tiered_pool.cc token_history.cc
  PUBLIC quire::backend absl::flat_hash_map absl::inlined_vector absl::span absl::statusor
  PRIVATE absl::str_format absl::strings)
