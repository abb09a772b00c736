// A transport whose requests are known beforehand.

#pragma once

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/exchange.h"

namespace quire {

class StringMessage final : public EncodedMessage {
 public:
  explicit StringMessage(std::string bytes) : bytes_(std::move(bytes)) {}

  size_t size() const override { return bytes_.size(); }
  std::unique_ptr<google::protobuf::io::ZeroCopyInputStream> Open() override {
    return std::make_unique<google::protobuf::io::ArrayInputStream>(
        bytes_.data(), static_cast<int>(bytes_.size()));
  }

 private:
  const std::string bytes_;
};

// For one thread, or for calls that end before their fields are read.
struct ScriptedTransport final : Transport {
  explicit ScriptedTransport(std::vector<std::string> encoded) : requests(std::move(encoded)) {}

  void Accept() override {}

  std::unique_ptr<EncodedMessage> Read() override {
    before_read();
    if (reads == requests.size()) return nullptr;
    return std::make_unique<StringMessage>(std::move(requests[reads++]));
  }

  bool Write(const google::protobuf::Message& response) override {
    before_write();
    responses.push_back(response.SerializeAsString());
    return true;
  }

  std::vector<std::string> requests;
  size_t reads = 0;
  std::vector<std::string> responses;
  std::function<void()> before_read = [] {};
  std::function<void()> before_write = [] {};
};

}  // namespace quire
