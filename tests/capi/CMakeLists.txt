quire_test(capi_test SOURCES attention_test.cc boundary_test.cc cache_test.cc device_test.cc
           LIBRARIES quire::c)
target_include_directories(capi_test PRIVATE ${PROJECT_SOURCE_DIR})

add_executable(capi_c99_test c99_test.c)
set_target_properties(capi_c99_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_compile_options(capi_c99_test PRIVATE -Wall -Wextra -pedantic-errors)
target_link_libraries(capi_c99_test PRIVATE quire::c)
add_test(NAME capi_c99_test COMMAND capi_c99_test)

add_test(NAME capi_exports_test
         COMMAND ${CMAKE_COMMAND} -Dlibrary=$<TARGET_FILE:quire_c>
                 -Dinclude=${PROJECT_SOURCE_DIR}/capi/include -Dnm=${CMAKE_NM}
                 -Dobjdump=${CMAKE_OBJDUMP} -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
