// How calls share the memory for messages. tests/soak/flood.py measures the process's peak.

#include <atomic>
#include <chrono>
#include <future>
#include <string>

#include "proto/convert.h"
#include "tests/server/fixture.h"

namespace quire {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr size_t kMiB = 1 << 20;

// A request that fails once it has been decoded, with NotFound.
v1::SessionRequest RequestOf(size_t bytes) {
  v1::SessionRequest request;
  request.mutable_write_import()->mutable_data()->resize(bytes);
  return request;
}

// There is memory for two of the largest requests, and for one of the largest responses.
class MemoryTest : public ServiceFixture {
 protected:
  void SetUp() override {
    options.limits.max_message_bytes = 4 * kMiB;
    options.limits.max_message_memory = 32 * kMiB;
  }

  static Ticket Reserve(ClientSession& session, uint64_t bytes, uint32_t timeout_ms = 0) {
    v1::SessionRequest request;
    request.set_timeout_ms(timeout_ms);
    request.mutable_reserve()->set_bytes(bytes);
    return session.Send(request);
  }

  // A session that holds half of the memory for requests, until it sends one or ends.
  std::unique_ptr<ClientSession> Hoarder() {
    auto session = Open();
    EXPECT_OK(session->Wait(Reserve(*session, 4 * kMiB)));
    return session;
  }

  absl::Status Answer(const std::string& encoded) {
    ScriptedTransport transport({encoded});
    EXPECT_OK(service->RunSession({}, transport));
    EXPECT_TRUE(response.ParseFromString(transport.responses.at(0)));
    return StatusOf(response);
  }

  v1::SessionResponse response;
};

TEST_F(MemoryTest, ACallIsNotReadUntilThereIsMemoryForIt) {
  Start();
  auto first = Hoarder();
  const auto second = Hoarder();
  ScriptedTransport transport({SmallAttendRequest().SerializeAsString()});
  EXPECT_TRUE(Fails(service->Attend({.deadline = Clock::now() + 20ms}, transport),
                    Code::kDeadlineExceeded));
  EXPECT_EQ(transport.reads, 0);
  std::future<Code> patient = Async([&] { return service->Attend({}, transport); });
  first.reset();
  EXPECT_EQ(patient.get(), Code::kOk);
}

TEST_F(MemoryTest, SmallRequestsNeverWaitForMemory) {
  Start();
  const auto first = Hoarder();
  const auto second = Hoarder();
  EXPECT_OK(Attend({.request_bytes = SmallAttendRequest().ByteSizeLong()}));
  EXPECT_OK(CheckedClient(*Open(), options.model).Prefill(1, Count(9)));
}

TEST_F(MemoryTest, AReservationLastsForOneRequest) {
  Start();
  const auto first = Hoarder();
  const auto second = Hoarder();
  const auto third = Open();
  EXPECT_TRUE(
      Fails(third->Wait(Reserve(*third, 2 * kMiB, /*timeout_ms=*/20)), Code::kDeadlineExceeded));
  const Ticket waiting = Reserve(*third, 4 * kMiB);
  EXPECT_TRUE(Fails(first->Wait(first->Send(RequestOf(3 * kMiB))), Code::kNotFound));
  EXPECT_OK(third->Wait(waiting));
}

TEST_F(MemoryTest, UnannouncedRequestsWaitUpToALimitAndAreThenRefused) {
  Start();
  auto first = Hoarder();
  const auto second = Hoarder();
  std::atomic<int> refused = 0;
  std::vector<std::future<Code>> calls(3);
  for (std::future<Code>& call : calls) {
    call = Async([&] {
      const auto session = Open();
      absl::Status status = session->Wait(session->Send(RequestOf(3 * kMiB))).status();
      refused += Fails(status, Code::kResourceExhausted, "max_message_memory") ? 1 : 0;
      EXPECT_OK(session->Wait(session->Admit(1, {})));
      return status;
    });
  }
  EXPECT_TRUE(Eventually([&] { return refused == 1; }));
  first.reset();
  int decoded = 0;
  for (std::future<Code>& call : calls) decoded += call.get() == Code::kNotFound ? 1 : 0;
  EXPECT_EQ(decoded, 2);
}

TEST_F(MemoryTest, AClientThatReservesAndSendsNothingIsEnded) {
  options.limits.step_timeout = 50ms;
  Start();
  const auto first = Hoarder();
  const auto second = Hoarder();
  EXPECT_OK(Attend());
  EXPECT_TRUE(Eventually([&] { return stats().sessions() == 0; }));
}

TEST_F(MemoryTest, ALargeResponseWaitsWhileAnotherIsUnread) {
  Start();
  v1::AttendRequest request;  // Of 0.4 MiB, for 3 MiB of zeros.
  request.mutable_shape()->set_query_heads(96);
  request.mutable_shape()->set_kv_heads(1);
  request.mutable_shape()->set_key_dim(8);
  request.mutable_shape()->set_value_dim(64);
  request.add_query_lengths(256);
  request.add_kv_lengths(0);
  request.mutable_query()->mutable_data()->resize(256 * 96 * 8 * 2);
  Gate reader;
  reader.Close();
  ScriptedTransport slow({request.SerializeAsString()});
  slow.before_write = [&] { reader.Pass().IgnoreError(); };
  std::future<Code> unread = Async([&] { return service->Attend({}, slow); });
  ASSERT_TRUE(Eventually([&] { return reader.arrivals() == 1; }));
  v1::AttendResponse result;
  EXPECT_TRUE(Fails(AttendOnce(*service, {.deadline = Clock::now() + 100ms}, request, result),
                    Code::kDeadlineExceeded));
  reader.Open();
  EXPECT_EQ(unread.get(), Code::kOk);
  EXPECT_OK(AttendOnce(*service, {}, request, result));
}

TEST_F(MemoryTest, ARequestThatWouldSwellIsRefusedBeforeItIsDecoded) {
  Start();
  v1::SessionRequest request;
  request.set_id(7);
  for (int i = 0; i < 100'000; ++i) request.mutable_begin_step()->add_entries();
  EXPECT_TRUE(Fails(Answer(request.SerializeAsString()), Code::kInvalidArgument,
                    "BeginStep.entries has more"));
  EXPECT_EQ(response.id(), 7);

  request.mutable_admit()->mutable_tokens()->Resize(1'000'000, 1);
  EXPECT_TRUE(
      Fails(Answer(request.SerializeAsString()), Code::kInvalidArgument, "Admit.tokens has more"));

  std::string unknown_fields;
  for (int i = 0; i < 100'000; ++i) unknown_fields += "\xf8\x07\x01";
  EXPECT_TRUE(Fails(Answer(unknown_fields), Code::kInvalidArgument, "SessionRequest has more"));
}

TEST_F(MemoryTest, TheLargestRequestsWithinTheLimitsAreDecoded) {
  options.cache.max_sequence_length = 131072;
  options.cache.max_sequences = 1024;
  Start();
  v1::SessionRequest request;
  request.mutable_admit()->mutable_tokens()->Resize(131072, -1);  // Ten bytes each.
  EXPECT_OK(Answer(request.SerializeAsString()));
  for (int i = 0; i < 1024; ++i) {
    v1::BeginStep::Entry& entry = *request.mutable_begin_step()->add_entries();
    entry.mutable_tokens()->Resize(16, 1 << 30);
    entry.mutable_tree_mask()->Resize(16, 1);
  }
  EXPECT_TRUE(Fails(Answer(request.SerializeAsString()), Code::kNotFound, "entries[0].sequence"));
}

TEST_F(MemoryTest, BytesThatAreNoRequestAreRefused) {
  Start();
  for (const char* bytes : {"\x1a\x7f", "\x0b", "\x08", "\x1a\x02\x12\x05"}) {
    EXPECT_TRUE(Fails(Answer(bytes), Code::kInvalidArgument, "not a quire.v1.SessionRequest"));
  }
}

}  // namespace
}  // namespace quire
