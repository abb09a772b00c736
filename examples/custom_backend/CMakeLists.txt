cmake_minimum_required(VERSION 3.22)
project(QuireBackendExample LANGUAGES CXX)

find_package(Quire 0.1 REQUIRED COMPONENTS cxx conformance)

add_library(plain_backend STATIC plain_backend.cc)
target_link_libraries(plain_backend PUBLIC quire::backend)
target_compile_options(plain_backend PRIVATE -O2)

add_executable(plain_backend_test plain_backend_test.cc)
target_link_libraries(plain_backend_test PRIVATE plain_backend quire::conformance quire::kv_cache)
