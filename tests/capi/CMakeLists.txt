quire_test(capi_test SOURCES attention_test.cc boundary_test.cc cache_test.cc device_test.cc
           LIBRARIES quire::c)
target_include_directories(capi_test PRIVATE ${PROJECT_SOURCE_DIR})

add_executable(capi_c99_test c99_test.c)
set_target_properties(capi_c99_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_compile_options(capi_c99_test PRIVATE -Wall -Wextra -pedantic-errors)
target_link_libraries(capi_c99_test PRIVATE quire::c)
add_test(NAME capi_c99_test COMMAND capi_c99_test)

include(grown_library.cmake)
foreach(library c c_grown)
  set(name released_program_with_${library})
  add_executable(${name} released_program.c)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE quire_${library})
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Padding after a struct's last field would be taken for the next field that it gains.
add_test(NAME capi_structs_end_without_padding
         COMMAND ${CMAKE_C_COMPILER} -fsyntax-only -Wpadded ${PROJECT_SOURCE_DIR}/capi/include/quire.h)
set_tests_properties(capi_structs_end_without_padding PROPERTIES
                     FAIL_REGULAR_EXPRESSION "padding (struct )?size")

add_test(NAME capi_exports_test
         COMMAND ${CMAKE_COMMAND} -Dlibrary=$<TARGET_FILE:quire_c>
                 -Dinclude=${PROJECT_SOURCE_DIR}/capi/include -Dnm=${CMAKE_NM}
                 -Dobjdump=${CMAKE_OBJDUMP} -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
