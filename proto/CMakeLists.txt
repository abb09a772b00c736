# quire::proto has the messages and needs no gRPC; quire::rpc adds the stubs.

# Protobuf 22 and later state their dependencies only in their own package file, which Debian lacks.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

set(out ${CMAKE_CURRENT_BINARY_DIR})
set(attention quire/v1/attention)
set(health grpc/health/v1/health)
add_custom_command(
  OUTPUT ${out}/${attention}.pb.cc ${out}/${attention}.pb.h ${out}/${attention}.grpc.pb.cc
         ${out}/${attention}.grpc.pb.h ${out}/${health}.pb.cc ${out}/${health}.pb.h
         ${out}/${health}.grpc.pb.cc ${out}/${health}.grpc.pb.h
  COMMAND protobuf::protoc -I. --cpp_out=${out} ${attention}.proto ${health}.proto
  COMMAND protobuf::protoc -I. --grpc_out=${out}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${attention}.proto
          ${health}.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${attention}.proto ${health}.proto
  VERBATIM)

quire_library(proto
  SOURCES ${out}/${attention}.pb.cc address.cc convert.cc
  PUBLIC quire::model protobuf::libprotobuf
  PRIVATE quire::util absl::str_format absl::strings)
target_include_directories(quire_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)

quire_library(rpc
  SOURCES ${out}/${attention}.grpc.pb.cc ${out}/${health}.grpc.pb.cc ${out}/${health}.pb.cc
  PUBLIC quire::proto gRPC::grpc++)
# The stubs are templates that take long to optimise and are not where a call's time goes.
target_compile_options(quire_rpc PRIVATE -O1)
