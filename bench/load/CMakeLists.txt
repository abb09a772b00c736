find_package(nlohmann_json REQUIRED)
# Debian 12 ships no CMake package for RE2.
find_package(PkgConfig REQUIRED)
pkg_check_modules(RE2 REQUIRED re2)

quire_library(trace
  SOURCES date_column.cc synthetic.cc trace.cc trace_csv.cc trace_format.cc trace_jsonl.cc
          trace_rows.cc
  PUBLIC quire::kv_cache quire::util
  PRIVATE absl::flat_hash_map absl::strings absl::time nlohmann_json::nlohmann_json
          ${RE2_LINK_LIBRARIES})
target_include_directories(quire_trace SYSTEM PRIVATE ${RE2_INCLUDE_DIRS})

quire_library(load
  SOURCES cache_replay.cc child_server.cc direct_target.cc engine.cc remote_target.cc
          report_json.cc report_text.cc request_pool.cc runner.cc sample_check.cc
          stand_in_model.cc step_tensors.cc summary.cc sweep.cc
  PUBLIC quire::model quire::trace
  PRIVATE quire::client quire::util nlohmann_json::nlohmann_json)
set_source_files_properties(report_json.cc PROPERTIES COMPILE_OPTIONS -O0)  # It runs once.
