add_executable(support_page ${PROJECT_SOURCE_DIR}/scripts/support_page.cc)
set_target_properties(support_page PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(support_page PRIVATE quire::backend)

add_test(NAME support_page_is_current
         COMMAND sh -c "\"$0\" | diff docs/support.md - || { echo 'Run ./dev docs'; exit 1; }"
                 $<TARGET_FILE:support_page>
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# The README's C++ example, which must print what its last comment says.
set(readme_path ${PROJECT_SOURCE_DIR}/README.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${readme_path})
file(READ ${readme_path} readme)
string(REGEX MATCH "```cpp\n([^`]*// ([^\n]*)\n}\n)```" match "${readme}")
set(example "${CMAKE_MATCH_1}")
set(expected "${CMAKE_MATCH_2}")
file(CONFIGURE OUTPUT readme_example.cc CONTENT "@example@" @ONLY)
add_executable(readme_example ${CMAKE_CURRENT_BINARY_DIR}/readme_example.cc)
target_link_libraries(readme_example PRIVATE quire::kv_cache)
add_test(NAME readme_example COMMAND readme_example)
set_tests_properties(readme_example PROPERTIES PASS_REGULAR_EXPRESSION "^${expected}\n$")
