target_sources(quire_backend PRIVATE
  ${CMAKE_CURRENT_LIST_DIR}/attend.cc
  ${CMAKE_CURRENT_LIST_DIR}/cache_writer.cc
  ${CMAKE_CURRENT_LIST_DIR}/cpu_backend.cc
  ${CMAKE_CURRENT_LIST_DIR}/index_plan.cc
  ${CMAKE_CURRENT_LIST_DIR}/schedule.cc)
target_link_libraries(quire_backend PRIVATE quire::cpu_kernels)
