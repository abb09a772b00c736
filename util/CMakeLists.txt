# The libraries use only the headers here, and so do without ICU.
if(NOT (QUIRE_CLI OR QUIRE_SERVICE OR QUIRE_TESTS))
  return()
endif()

find_package(ICU REQUIRED COMPONENTS i18n uc)

quire_library(util
  SOURCES progress.cc text_file.cc
  PUBLIC absl::status absl::statusor absl::str_format
  PRIVATE absl::strings ICU::i18n ICU::uc)
