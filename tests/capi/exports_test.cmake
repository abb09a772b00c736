# libquire.so exports exactly the functions of quire.h, and needs no framework, no RPC
# library and no CUDA driver in order to load.

execute_process(COMMAND ${nm} --dynamic --defined-only --format=just-symbols ${library}
                OUTPUT_VARIABLE exported COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${exported}")
file(GLOB headers ${include}/*.h)
foreach(header IN LISTS headers)
  file(READ ${header} part)
  string(APPEND text "${part}")
endforeach()
string(REGEX MATCHALL " quire_[a-z_]+\\(" declared "${text}")
list(TRANSFORM declared REPLACE "[ (]" "")
list(SORT exported)
list(SORT declared)
if(NOT exported STREQUAL declared)
  set(extra ${exported})
  list(REMOVE_ITEM extra ${declared})
  list(REMOVE_ITEM declared ${exported})
  message(FATAL_ERROR "Exported but not declared: ${extra}\nDeclared but not exported: ${declared}")
endif()

execute_process(COMMAND ${objdump} --private-headers ${library} OUTPUT_VARIABLE headers
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED +[^\n]+" needed "${headers}")
if(NOT needed MATCHES "libc\\.so" OR needed MATCHES "grpc|protobuf|torch|python|libcuda")
  message(FATAL_ERROR "libquire.so has the wrong dependencies: ${needed}")
endif()
