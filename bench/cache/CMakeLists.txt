find_package(nlohmann_json REQUIRED)

add_executable(cache_bench cache_bench.cc)
set_target_properties(cache_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench/bin)
quire_search_bundle(cache_bench ../../lib)
target_link_libraries(cache_bench PRIVATE quire::load nlohmann_json::nlohmann_json)
