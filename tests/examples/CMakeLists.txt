# Builds and runs each example as a user would: outside this build, against an installed copy.

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  message(STATUS "The examples are not tested with sanitizers: they are built without this build's flags")
  return()
endif()

include(GNUInstallDirs)
set(examples ${PROJECT_SOURCE_DIR}/examples)
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)

add_test(NAME examples_install
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSOURCE=${PROJECT_SOURCE_DIR}
                 -DPREFIX=${prefix} -P ${CMAKE_CURRENT_SOURCE_DIR}/install.cmake)
set_tests_properties(examples_install PROPERTIES FIXTURES_SETUP installed_quire)

# Configures and builds a CMake project, and runs its `program`.
function(quire_example_test name source program)
  set(options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER}
              -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
              --no-warn-unused-cli)
  if(QUIRE_HAVE_CUDA)
    list(APPEND options -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..)
  endif()
  add_test(NAME example_${name}
           COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${source} ${CMAKE_CURRENT_BINARY_DIR}/${name}
                   --build-generator ${CMAKE_GENERATOR} --build-options ${options}
                   --test-command ${program} ${ARGN})
  set_tests_properties(example_${name} PROPERTIES FIXTURES_REQUIRED installed_quire)
endfunction()

quire_example_test(c_decode ${examples}/c_decode decode)
set_tests_properties(example_c_decode PROPERTIES PASS_REGULAR_EXPRESSION
  "klm: 32 of 40 tokens cached.*012 -> 3456789abcde\n.*klm -> nopqrstuvwxy\n")

quire_example_test(custom_backend ${examples}/custom_backend plain_backend_test --gtest_brief=1)
# A backend that refused everything would have no failure either.
set_tests_properties(example_custom_backend PROPERTIES
  PASS_REGULAR_EXPRESSION "PASSED  . [0-9][0-9][0-9]+ tests" FAIL_REGULAR_EXPRESSION "FAILED")

find_program(QUIRE_GO go)
# Go links through the pkg-config file, and its build cache would not notice a change to quire.h.
add_test(NAME example_go WORKING_DIRECTORY ${examples}/go
         COMMAND ${QUIRE_GO} test -count=1 -bench=Decode/keys=256 -benchtime=1x)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/capi/include/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
foreach(header IN LISTS headers)
  file(MD5 ${header} hash)
  string(MD5 header_hash "${header_hash}${hash}")
endforeach()
set(environment PKG_CONFIG_PATH=${prefix}/${CMAKE_INSTALL_LIBDIR}/pkgconfig CC=${CMAKE_C_COMPILER}
                CGO_ENABLED=1 CGO_CPPFLAGS=-DQUIRE_HEADER=${header_hash}
                GOCACHE=${CMAKE_CURRENT_BINARY_DIR}/go_cache GOPATH=${CMAKE_CURRENT_BINARY_DIR}/go_path)
set_tests_properties(example_go PROPERTIES FIXTURES_REQUIRED installed_quire ENVIRONMENT "${environment}")
if(NOT QUIRE_GO)
  message(STATUS "Go was not found, so its example is not tested")
  set_tests_properties(example_go PROPERTIES DISABLED ON)
endif()
