quire_library(util
  SOURCES progress.cc text_file.cc
  PUBLIC absl::status absl::statusor
  PRIVATE absl::str_format absl::strings)
