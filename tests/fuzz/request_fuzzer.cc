// Decodes a Conversation (conversation.proto) and has a fresh service answer each of its requests.

#include <google/protobuf/io/coded_stream.h>

#include <string>
#include <vector>

#include "quire/registry.h"
#include "server/service.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/server/scripted_transport.h"

namespace quire {
namespace {

// Encoded requests, which need not be well formed.
struct Conversation {
  std::vector<std::string> session;
  std::vector<std::string> attend;
};

// Unlike a parser, this keeps what comes before a damaged part.
Conversation Split(const uint8_t* data, size_t size) {
  Conversation conversation;
  google::protobuf::io::CodedInputStream input(data, static_cast<int>(size));
  while (const uint32_t tag = input.ReadTag()) {
    int length = 0;
    std::string message;
    if (!input.ReadVarintSizeAsInt(&length) || !input.ReadString(&message, length)) break;
    (tag >> 3 == 1 ? conversation.session : conversation.attend).push_back(message);
  }
  return conversation;
}

// One head of 8, so that a token's tensor is 16 bytes; a window, sinks and FP8, for their paths.
ServiceOptions Options() {
  constexpr char kConfig[] = R"({"model_type": "gpt_oss", "num_hidden_layers": 2,
      "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3})";
  ServiceOptions options = {
      .model = ParseModelConfig(kConfig, "fuzz", {.kv_type = DType::kFloat8E4M3, .page_size = 2})
                   .value(),
      .limits = {.max_message_bytes = 1 << 16, .max_staging_bytes = 1 << 18}};
  options.cache = CacheFor(
      options.model, /*pages=*/6,
      {.max_sequences = 4, .max_sequence_length = 16, .max_step_tokens = 8, .host_bytes = 1 << 12});
  return options;
}

void CheckResponse(const std::string& encoded_request, const std::string& encoded) {
  v1::SessionResponse response;
  Require(response.ParseFromString(encoded), "a client can decode the response");
  Require((response.code() == 0) == response.message().empty(), "a failure has a message");
  if (response.code() != 0) return;
  v1::SessionRequest request;
  Require(request.ParseFromString(encoded_request) && request.id() == response.id(),
          "a response has its request's id");
}

void Answer(const Conversation& conversation) {
  static const auto backend = CreateBackend("cpu", {.threads = 1}).value();
  static const ServiceOptions options = Options();
  const auto service = Service::Create(*backend, options).value();
  ScriptedTransport session(conversation.session);
  Require(service->RunSession({}, session).ok(), "no request ends a session");
  Require(session.responses.size() == conversation.session.size(), "each request gets a response");
  for (size_t i = 0; i < session.responses.size(); ++i)
    CheckResponse(conversation.session[i], session.responses[i]);
  for (const std::string& encoded : conversation.attend) {
    ScriptedTransport call({encoded});
    Require(!absl::IsInternal(service->Attend({}, call)), "a bad request is blamed on its sender");
  }
  const v1::GetStatsResponse stats = service->GetStats();
  Require(stats.pages_in_use() == 0 && stats.sequences() == 0, "a session leaves nothing behind");
  Require(service->fault().ok(), "no request breaks the device");
}

}  // namespace
}  // namespace quire

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  quire::Answer(quire::Split(data, size));
  return 0;
}
