add_library(require_gpu OBJECT require_gpu.cc)
target_compile_options(require_gpu PRIVATE -O0)
target_link_libraries(require_gpu PRIVATE quire::backend GTest::gtest)

# No device is visible here, whatever the host has.
add_test(NAME a_missing_gpu_can_be_a_failure
         COMMAND capi_test --gtest_filter=*AWindowOfZeroNeedsOnlyItsFlag/cuda)
set_tests_properties(a_missing_gpu_can_be_a_failure PROPERTIES
  ENVIRONMENT "QUIRE_REQUIRE_GPU=1;CUDA_VISIBLE_DEVICES=" PASS_REGULAR_EXPRESSION "Failure.*QUIRE_REQUIRE_GPU is 1")
