# The Python package. In a build tree it is importable from python/, where links to its sources lie
# beside the extension. The install component `python` is a copy that carries its own libraries.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Finds an installed Python package without importing it.
function(quire_find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "The Python package is built with ${name}. Install it with\n"
                        "  ${Python_EXECUTABLE} -m pip install ${name}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

quire_find_python_package(nanobind nanobind_folder)
quire_find_python_package(jaxlib jaxlib_folder) # Only for XLA's headers.
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)

nanobind_add_module(
  quire_python STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
  native/arguments.cc native/batch.cc native/calls.cc native/error.cc native/from_python.cc
  native/guarded_plan.cc native/interrupt.cc native/kv.cc native/overlap.cc native/rows.cc native/sparse.cc
  native/model.cc native/module.cc native/paged_cache.cc native/translate.cc native/xla.cc)
target_include_directories(quire_python PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(quire_python SYSTEM PRIVATE ${jaxlib_folder}/include)
target_link_libraries(quire_python PRIVATE quire::c)
# The older kind of search path also serves the libraries that libquire.so needs in turn.
target_link_options(quire_python PRIVATE LINKER:--disable-new-dtags)
set(package ${CMAKE_CURRENT_BINARY_DIR}/quire)
set_target_properties(quire_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package}
                                              INSTALL_RPATH "$ORIGIN/lib")

file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/quire quire/*)
list(REMOVE_ITEM sources __pycache__)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/quire/${source} ${package}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/bench/workloads ${package}/_workloads SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/bench/peers ${package}/_peers SYMBOLIC)

set(component COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY quire DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/bench/workloads/ DESTINATION quire/_workloads ${component})
install(FILES ${PROJECT_SOURCE_DIR}/bench/peers/sparse_h100.json DESTINATION quire/_peers ${component})
install(TARGETS quire_python LIBRARY DESTINATION quire ${component})
install(CODE "set(library $<TARGET_SONAME_FILE:quire_c>)" ${component})
install(SCRIPT carry_libraries.cmake ${component})
