cmake_minimum_required(VERSION 3.22)
project(QuireDecodeExample LANGUAGES C)

find_package(Quire 0.1 REQUIRED)

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE quire::c)
