# libquire.so. Its soname changes only if quire.h ever breaks compatibility.
add_library(quire_c SHARED attention.cc boundary.cc cache.cc convert.cc device.cc model.cc structs.cc)
add_library(quire::c ALIAS quire_c)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(
  quire_c
  PROPERTIES OUTPUT_NAME quire
             EXPORT_NAME c
             SOVERSION 0
             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
             LINK_DEPENDS ${exports})
target_include_directories(quire_c PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(quire_c PRIVATE QUIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(quire_c PRIVATE quire::backend quire::kv_cache quire::model_shape absl::str_format)
target_link_options(quire_c PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined
                    LINKER:--as-needed)
