find_package(nlohmann_json 3.10 REQUIRED)

quire_library(model
  SOURCES config_fields.cc model_config.cc model_shape.cc
  PUBLIC quire::backend
  PRIVATE quire::util absl::str_format absl::strings nlohmann_json::nlohmann_json)
