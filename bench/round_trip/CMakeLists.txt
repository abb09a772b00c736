find_package(nlohmann_json REQUIRED)

add_executable(round_trip_bench round_trip_bench.cc)
set_target_properties(round_trip_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench/bin)
quire_search_bundle(round_trip_bench ../../lib)
target_link_libraries(round_trip_bench PRIVATE quire::client quire::rpc quire::server
                                               nlohmann_json::nlohmann_json)
