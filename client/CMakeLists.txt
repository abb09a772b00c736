# quire::client_session needs no gRPC: it builds requests for any transport.
quire_library(client_session
  SOURCES client_session.cc moves.cc shared_memory.cc
  PUBLIC quire::proto absl::span
  PRIVATE absl::cleanup absl::str_format rt)

quire_library(client
  SOURCES client.cc
  PUBLIC quire::client_session
  PRIVATE quire::rpc quire::util absl::str_format absl::strings)
