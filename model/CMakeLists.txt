quire_library(model_shape
  SOURCES config_fields.cc families.cc family_readers.cc layers.cc model_config.cc model_shape.cc
  PUBLIC quire::backend
  PRIVATE absl::str_format absl::strings)

# LoadModel and ParseModelConfig, which libquire.so does without.
if(QUIRE_SERVICE)
  find_package(nlohmann_json 3.10 REQUIRED)
  quire_library(model
    SOURCES model_file.cc
    PUBLIC quire::model_shape
    PRIVATE quire::util absl::str_format absl::strings nlohmann_json::nlohmann_json)
endif()
