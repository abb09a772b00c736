# Each target is an ordinary test that replays its seeds. `./dev test fuzz` builds them with
# QUIRE_LIBFUZZER, and they then look for new inputs.
option(QUIRE_LIBFUZZER "Link the fuzz targets to libFuzzer, which needs Clang" OFF)

set(seeds ${CMAKE_CURRENT_BINARY_DIR}/seeds)
file(COPY seeds/ DESTINATION ${seeds} PATTERN *.txtpb EXCLUDE)

function(quire_fuzzer name)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE quire::util ${ARGN})
  if(QUIRE_LIBFUZZER)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    target_compile_options(${name}_fuzzer PRIVATE -O0)
    target_link_libraries(${name}_fuzzer PRIVATE replay)
    add_test(NAME ${name}_fuzzer COMMAND ${name}_fuzzer ${seeds}/${name})
  endif()
endfunction()

add_library(replay OBJECT EXCLUDE_FROM_ALL replay.cc)
quire_fuzzer(import quire::kv_cache)
quire_fuzzer(model_config quire::model)
quire_fuzzer(request quire::service)
quire_fuzzer(trace quire::trace)
quire_fuzzer(workload quire::harness)

# The request seeds are kept as text, and the target reads the wire format.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
foreach(name hybrid stateless)
  add_custom_command(
    OUTPUT ${seeds}/request/${name}
    COMMAND protobuf::protoc -I. -I${PROJECT_SOURCE_DIR}/proto --encode=Conversation
            conversation.proto < seeds/request/${name}.txtpb > ${seeds}/request/${name}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    DEPENDS conversation.proto seeds/request/${name}.txtpb)
  target_sources(request_fuzzer PRIVATE ${seeds}/request/${name})
endforeach()
