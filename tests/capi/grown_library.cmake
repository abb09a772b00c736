# quire_c_grown: libquire as a later release might be, with two more fields in every struct that has
# a struct_size.

set(grown ${CMAKE_CURRENT_BINARY_DIR}/grown)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/capi/include/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
foreach(header IN LISTS headers)
  file(READ ${header} text)
  string(REGEX REPLACE "(\n  uint32_t struct_size;[^\n]*(\n[^}\n][^\n]*|\n)*)\n}"
         "\\1\n  int32_t later_option;\n  int32_t later_count;\n}" text "${text}")
  cmake_path(GET header FILENAME name)
  file(CONFIGURE OUTPUT ${grown}/${name} CONTENT "@text@" @ONLY)
endforeach()
file(CONFIGURE OUTPUT ${grown}/has_grown.cc CONTENT [[
#include "quire.h"
static_assert(sizeof(quire_config::later_count) + sizeof(quire_batch::later_count) +
              sizeof(quire_cache_stats::later_count) == 12);
]])

get_target_property(sources quire_c SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/capi/)
add_library(quire_c_grown STATIC ${sources} ${grown}/has_grown.cc)
target_include_directories(quire_c_grown BEFORE PRIVATE ${grown})
target_compile_definitions(quire_c_grown PRIVATE $<TARGET_PROPERTY:quire_c,COMPILE_DEFINITIONS>)
target_compile_options(quire_c_grown PRIVATE -O0)
get_target_property(libraries quire_c LINK_LIBRARIES)
target_link_libraries(quire_c_grown PRIVATE ${libraries})
