#include <cstdint>

#include "gtest/gtest.h"
#include "quire.h"
#include "tests/capi/fixture.h"

namespace quire::capi_test {
namespace {

using CDeviceTest = BackendTest;

TEST_P(CDeviceTest, AnEventOrdersACopyAfterAFillOnAnotherStream) {
  quire_stream* stream = nullptr;
  quire_event* start = nullptr;
  quire_event* filled = nullptr;
  quire_buffer* pinned = nullptr;
  ASSERT_TRUE(Succeeds(quire_stream_create, backend_, &stream));
  ASSERT_TRUE(Succeeds(quire_event_create, backend_, &start));
  ASSERT_TRUE(Succeeds(quire_event_create, backend_, &filled));
  ASSERT_TRUE(Succeeds(quire_buffer_create_pinned, backend_, 4, &pinned));
  void* memory = Allocate(4);

  EXPECT_TRUE(Succeeds(quire_event_record, start, quire_stream_handle(stream)));
  EXPECT_TRUE(Succeeds(quire_fill, backend_, memory, 0xAB, 4, quire_stream_handle(stream)));
  EXPECT_TRUE(Succeeds(quire_event_record, filled, quire_stream_handle(stream)));
  EXPECT_TRUE(Succeeds(quire_event_block, filled, nullptr));
  Copy(quire_buffer_data(pinned), memory, 4);
  EXPECT_EQ(*static_cast<uint32_t*>(quire_buffer_data(pinned)), 0xABABABAB);

  int32_t reached = 0;
  double microseconds = -1;
  EXPECT_TRUE(Succeeds(quire_event_synchronize, filled));
  EXPECT_TRUE(Succeeds(quire_event_reached, filled, &reached));
  EXPECT_EQ(reached, 1);
  EXPECT_TRUE(Succeeds(quire_event_elapsed, start, filled, &microseconds));
  EXPECT_GE(microseconds, 0);

  quire_buffer_destroy(pinned);
  quire_event_destroy(filled);
  quire_event_destroy(start);
  quire_stream_destroy(stream);
}

TEST_P(CDeviceTest, TooMuchMemoryIsAStatus) {
  quire_buffer* buffer = nullptr;
  EXPECT_TRUE(Fails(QUIRE_RESOURCE_EXHAUSTED, "bytes", quire_buffer_create, backend_,
                    size_t{1} << 60, &buffer));
  EXPECT_NE(Allocate(16), nullptr);
}

INSTANTIATE_TEST_SUITE_P(Backends, CDeviceTest, Backends(), BackendName);

}  // namespace
}  // namespace quire::capi_test
