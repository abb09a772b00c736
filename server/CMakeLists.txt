# quire::service needs no gRPC, so the thread sanitizer and the fuzzers can run it.

find_package(gRPC CONFIG REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)

quire_library(service
  SOURCES byte_budget.cc decoding.cc exchange.cc executor.cc layer_settings.cc log.cc metrics.cc
          moves.cc operands.cc region.cc service.cc session.cc session_stream.cc staging.cc
          stateless.cc tokens.cc transfer.cc watchdog.cc
  PUBLIC quire::kv_cache quire::proto
  PRIVATE quire::util absl::cleanup absl::str_format absl::strings nlohmann_json::nlohmann_json
          OpenSSL::Crypto prometheus-cpp::pull spdlog::spdlog rt)

quire_library(server
  SOURCES health.cc server.cc unix_socket.cc
  PUBLIC quire::service
  PRIVATE quire::rpc absl::cleanup absl::synchronization gRPC::grpc++_reflection)
