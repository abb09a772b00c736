find_package(hwy REQUIRED)

quire_test(cpu_kernels_test
  SOURCES attention_test.cc convert_test.cc emulated_pair_units.cc thread_pool_test.cc
          top_keys_test.cc
  LIBRARIES quire::backend quire::cpu_kernels hwy::hwy)
set_source_files_properties(emulated_pair_units.cc PROPERTIES COMPILE_OPTIONS -O2)

# The same program, on emulated processors that lack the newer instruction sets.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  find_program(QUIRE_QEMU qemu-x86_64)
  function(quire_emulated_test processor instruction_sets)
    set(name emulated_${processor})
    add_test(NAME ${name} COMMAND ${QUIRE_QEMU} -cpu ${processor} $<TARGET_FILE:cpu_kernels_test>
                                  --gtest_filter=*InstructionSetOfThisProcessor*)
    set_tests_properties(${name} PROPERTIES
      PASS_REGULAR_EXPRESSION "plan: cpu (${instruction_sets}) .*PASSED"
      FAIL_REGULAR_EXPRESSION "FAILED")
  endfunction()
  # The sanitizers' address space cannot be emulated.
  if(QUIRE_QEMU AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    quire_emulated_test(Haswell "AVX2")
    quire_emulated_test(qemu64 "SCALAR|EMU128")
  else()
    message(STATUS "Without qemu-x86_64, older processors are tested only by masking features")
  endif()
endif()
