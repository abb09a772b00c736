# quire_library(name SOURCES ... [PUBLIC ...] [PRIVATE ...]): the static library quire::name.
# Public headers are included as "quire/x.h", and internal ones by their path from the root.
function(quire_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(quire_${name} STATIC ${arg_SOURCES})
  add_library(quire::${name} ALIAS quire_${name})
  set_target_properties(quire_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(quire_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  if(IS_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/include)
    target_include_directories(quire_${name}
                               PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  endif()
  target_link_libraries(quire_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# Makes a program look for libraries in `folder`, relative to itself, which is where `./dev bundle`
# puts them. Only the older RPATH tag also applies to the libraries' own dependencies.
function(quire_search_bundle target folder)
  set_property(TARGET ${target} APPEND PROPERTY BUILD_RPATH "$ORIGIN/${folder}")
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endfunction()

# quire_test(name SOURCES ... LIBRARIES ...): one GoogleTest program in the build's tests/bin.
function(quire_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  quire_search_bundle(${name} ../../lib)
  # Test bodies are slow to optimise and gain nothing from it.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} require_gpu GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()
