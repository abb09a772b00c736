#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "gtest/gtest.h"
#include "quire.h"
#include "tests/capi/fixture.h"

namespace quire::capi_test {
namespace {

// quire_config as a later quire.h might declare it.
struct LaterConfig {
  quire_config known = OneHead();
  int32_t new_option = 0;
};

// The last field of each struct in release 0.1, and where it ends. A field inserted before it
// breaks every compiled program.
#define EXPECT_LAYOUT(Struct, last_field, bytes) \
  EXPECT_EQ(offsetof(Struct, last_field) + sizeof(Struct::last_field), bytes)

TEST(CBoundaryTest, StructsKeepTheLayoutOfTheFirstRelease) {
  EXPECT_LAYOUT(quire_indices, is_int64, 16);
  EXPECT_LAYOUT(quire_rows, sequence_stride, 32);
  EXPECT_LAYOUT(quire_pages, head_stride, 32);
  EXPECT_LAYOUT(quire_scales, head_stride, 16);
  EXPECT_LAYOUT(quire_error, message, 1024);
  EXPECT_LAYOUT(quire_config, batch_invariant, 60);
  EXPECT_LAYOUT(quire_limits, max_kv_len, 20);
  EXPECT_LAYOUT(quire_batch, tree_mask, 208);
  EXPECT_LAYOUT(quire_kv, value_scales, 120);
  EXPECT_LAYOUT(quire_attend_args, new_key_rope, 272);
  EXPECT_LAYOUT(quire_top_keys_args, entries, 104);
  EXPECT_LAYOUT(quire_write_args, key_rope, 120);
  EXPECT_LAYOUT(quire_copy_args, destinations, 40);
  EXPECT_LAYOUT(quire_merge_args, lse, 224);
  EXPECT_LAYOUT(quire_backend_options, kv_splits, 16);
  EXPECT_LAYOUT(quire_backend_info, attend_calls, 48);
  EXPECT_LAYOUT(quire_cache_options, share_prefixes, 64);
  EXPECT_LAYOUT(quire_cache_stats, unsaved_pages, 152);
  EXPECT_LAYOUT(quire_prompt, num_content, 48);
}

TEST(CBoundaryTest, ALaterHeaderWorksUntilItSetsANewField) {
  LaterConfig config;
  config.known.struct_size = sizeof(config);
  EXPECT_TRUE(Succeeds(quire_supports, "cpu", &config.known));
  config.new_option = 1;
  EXPECT_TRUE(Fails(QUIRE_UNIMPLEMENTED, quire_version(), quire_supports, "cpu", &config.known));
}

TEST(CBoundaryTest, AnUnsetSizeIsNamed) {
  quire_config config = OneHead();
  for (const uint32_t size : {0U, 8U, 0xCCCCCCCCU}) {
    config.struct_size = size;
    EXPECT_TRUE(
        Fails(QUIRE_INVALID_ARGUMENT, "config.struct_size", quire_supports, "cpu", &config));
  }
}

TEST(CBoundaryTest, AnArrayWhoseSizesDifferIsNamed) {
  quire_backend* backend = nullptr;
  ASSERT_TRUE(Succeeds(quire_backend_create, "cpu", nullptr, &backend));
  const quire_cache_options options = {
      .struct_size = sizeof(options), .num_layers = 2, .num_groups = 2, .max_bytes = 1 << 20};
  std::array<quire_config, 2> configs = {OneHead(), OneHead()};
  configs[1].struct_size = 0;
  quire_cache* cache = nullptr;
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "configs[1].struct_size is 0", quire_cache_create,
                    backend, &options, configs.data(), nullptr, nullptr, &cache));
  quire_backend_destroy(backend);
}

TEST(CBoundaryTest, InterruptibleWorkGivesItsOwnStatus) {
  const quire_work work = [](void* config, quire_error* error) {
    return quire_supports("tpu", static_cast<const quire_config*>(config), error);
  };
  const quire_poll never = [](void*) { return 0; };
  quire_config config = OneHead();
  EXPECT_TRUE(Fails(QUIRE_NOT_FOUND, "tpu", quire_run_interruptibly, work, never, &config));
}

TEST(CBoundaryTest, NoExceptionCrosses) {
  quire_backend* backend = nullptr;
  ASSERT_TRUE(Succeeds(quire_backend_create, "cpu", nullptr, &backend));
  const quire_work throws = [](void*, quire_error*) -> quire_status { throw 7; };
  quire_graph* graph = nullptr;
  ASSERT_TRUE(Succeeds(quire_graph_capture, backend, throws, nullptr, nullptr, &graph));
  EXPECT_TRUE(Fails(QUIRE_INTERNAL, "exception", quire_graph_launch, graph, nullptr));
  quire_graph_destroy(graph);
  quire_backend_destroy(backend);
}

TEST(CBoundaryTest, NullArgumentsAreNamedAndNullHandlesIgnored) {
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "config is null", quire_supports, "cpu", nullptr));
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "plan is null", quire_plan_attend, nullptr, nullptr,
                    nullptr, nullptr));
  EXPECT_EQ(quire_supports(nullptr, nullptr, nullptr), QUIRE_INVALID_ARGUMENT);
  EXPECT_STREQ(quire_plan_describe(nullptr), "");
  quire_backend_destroy(nullptr);
  quire_cache_destroy(nullptr);
}

TEST(CBoundaryTest, AnUnknownBackendIsNotFoundAndLeavesTheHandleUnwritten) {
  quire_backend* backend = nullptr;
  EXPECT_TRUE(Fails(QUIRE_NOT_FOUND, "tpu", quire_backend_create, "tpu", nullptr, &backend));
  EXPECT_EQ(backend, nullptr);
  const quire_config config = OneHead();
  EXPECT_TRUE(Fails(QUIRE_NOT_FOUND, "tpu", quire_supports, "tpu", &config));
}

TEST(CBoundaryTest, ALongMessageIsCutAndTerminated) {
  const std::string name(5000, 'x');
  quire_backend* backend = nullptr;
  quire_error error;
  EXPECT_EQ(quire_backend_create(name.c_str(), nullptr, &backend, &error), QUIRE_NOT_FOUND);
  EXPECT_LT(std::string(error.message).size(), sizeof(error.message));
}

TEST(CBoundaryTest, BadEnumsAndAWindowWithoutItsFlagAreNamed) {
  const auto refuses = [](int32_t quire_config::* field, const char* words) {
    quire_config config = OneHead();
    config.*field = 99;
    return Fails(QUIRE_INVALID_ARGUMENT, words, quire_supports, "cpu", &config);
  };
  EXPECT_TRUE(refuses(&quire_config::query_type, "query_type is 99"));
  EXPECT_TRUE(refuses(&quire_config::kv_type, "kv_type is 99"));
  EXPECT_TRUE(refuses(&quire_config::table_form, "table_form is 99"));
  EXPECT_TRUE(refuses(&quire_config::kv_format, "kv_format is 99"));
  EXPECT_TRUE(refuses(&quire_config::window_left, "has_window"));
}

}  // namespace
}  // namespace quire::capi_test
