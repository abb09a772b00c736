# Installs BUILD's libraries and then moves them to PREFIX, so that a package which remembered its
# first home, or the checkout, would fail the examples.
cmake_minimum_required(VERSION 3.22)

file(REMOVE_RECURSE ${PREFIX} ${PREFIX}.first)
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --prefix ${PREFIX}.first
                        --component libraries COMMAND_ERROR_IS_FATAL ANY)
file(RENAME ${PREFIX}.first ${PREFIX})

if(NOT EXISTS ${PREFIX}/share/quire/proto/quire/v1/attention.proto)
  message(FATAL_ERROR "The service's protocol was not installed")
endif()

file(GLOB_RECURSE descriptions ${PREFIX}/*.cmake ${PREFIX}/*.pc)
foreach(description IN LISTS descriptions)
  file(READ ${description} text)
  string(FIND "${text}" "${SOURCE}/" position)
  if(position GREATER_EQUAL 0)
    message(FATAL_ERROR "${description} refers to the checkout at ${SOURCE}")
  endif()
endforeach()
