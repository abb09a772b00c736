foreach(file workloads/scored workloads/extra workloads/models workloads/steps peers/h100 peers/h200)
  set(path ${PROJECT_SOURCE_DIR}/bench/${file}.json)
  cmake_path(GET path STEM variable)
  file(READ ${path} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
configure_file(built_in.cc.in built_in.cc @ONLY)

find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
# Debian 12 ships no CMake package for RE2.
find_package(PkgConfig REQUIRED)
pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET GLOBAL re2)
set_property(TARGET PkgConfig::RE2 PROPERTY INTERFACE_COMPILE_OPTIONS "")  # It asks for C++11.

quire_library(harness
  SOURCES case_layout.cc device_peaks.cc host_probes.cc isolation.cc json.cc normal_data.cc
          result.cc roofline.cc row_check.cc runner.cc selection.cc sparse_inputs.cc staged_case.cc
          timing.cc workload.cc workload_file.cc ${CMAKE_CURRENT_BINARY_DIR}/built_in.cc
  PUBLIC quire::backend
  PRIVATE quire::cpu_kernels quire::util absl::cleanup hwy::hwy nlohmann_json::nlohmann_json
          PkgConfig::RE2)
