#include "proto/address.h"

#include <gtest/gtest.h>

namespace quire {
namespace {

// These only parse: nothing here opens a socket.

TEST(AddressTest, KnowsWhatOnlyThisMachineReaches) {
  for (const char* text : {"127.0.0.1:0", "127.9.9.9:80", "LocalHost:1", "[::1]:65535", "unix:s"}) {
    EXPECT_TRUE(Address::Parse(text).value().IsLocal()) << text;
    EXPECT_EQ(Address::Parse(text).value().ToString(), text);
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1.example.com:1",
                           "localhost.example.com:1"}) {
    EXPECT_FALSE(Address::Parse(text).value().IsLocal()) << text;
  }
}

TEST(AddressTest, RefusesAnythingElse) {
  for (const char* text : {"", "50051", ":50051", "localhost", "localhost:", "localhost:65536",
                           "localhost:-1", "::1:80", "http://localhost:80"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(Address::Parse(text).status())) << text;
  }
}

}  // namespace
}  // namespace quire
