#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "util/progress.h"
#include "util/text_file.h"

namespace quire {
namespace {

namespace fs = std::filesystem;
using std::string_literals::operator""s;
using testing::HasSubstr;

TEST(DecodeTextTest, EveryWayOfSavingReadsAlike) {
  for (const std::string& saved : {
           "a\n\xC3\xA9\n"s,
           "\xEF\xBB\xBF\x61\r\n\xC3\xA9\r\n"s,
           "a\r\xC3\xA9\r"s,
           "a\n\xE9\n"s,
           "\xFF\xFE\x61\0\r\0\n\0\xE9\0\n\0"s,
           "\xFE\xFF\0a\0\n\0\xE9\0\n"s,
           "a\0\n\0\xE9\0\n\0"s,
           "\0a\0\n\0\xE9\0\n"s,
       }) {
    EXPECT_EQ(DecodeText(saved).value(), "a\n\xC3\xA9\n") << Printable(saved);
  }
}

TEST(DecodeTextTest, JoinsSurrogatePairsAndRefusesHalves) {
  EXPECT_EQ(DecodeText("\xFF\xFE\x3D\xD8\x00\xDE"s).value(), "\xF0\x9F\x98\x80");
  EXPECT_THAT(DecodeText("\xFF\xFE\x3D\xD8"s).status().ToString(), HasSubstr("byte 2"));
  EXPECT_THAT(DecodeText("\xFF\xFE\x61\0b"s).status().ToString(), HasSubstr("byte 4"));
}

class TextFileTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { fs::remove_all(folder_); }

  std::string folder_ = testing::TempDir() + "text_file_XXXXXX";
};

TEST_F(TextFileTest, ReplacesAFileAndLeavesNothingElse) {
  const std::string path = folder_ + "/run.json";
  ASSERT_TRUE(CheckWritable(path).ok());
  EXPECT_TRUE(fs::is_empty(folder_));
  ASSERT_TRUE(WriteTextFile(path, "a longer old text").ok());
  ASSERT_TRUE(WriteTextFile(path, "new").ok());
  EXPECT_EQ(ReadTextFile(path).value(), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(TextFileTest, WritesThroughALink) {
  fs::create_symlink("target", folder_ + "/link");
  ASSERT_TRUE(WriteTextFile(folder_ + "/link", "text").ok());
  EXPECT_EQ(ReadTextFile(folder_ + "/target").value(), "text");
}

TEST_F(TextFileTest, ErrorsNameThePath) {
  const std::string missing = folder_ + "/no/such";
  for (const absl::Status& status :
       {ReadTextFile(missing).status(), ReadTextFile(folder_).status(), CheckWritable(missing),
        CheckWritable(folder_), WriteTextFile(missing, "")}) {
    EXPECT_THAT(status.ToString(), HasSubstr(folder_));
  }
}

TEST_F(TextFileTest, RefusesMoreThanTheLimit) {
  const std::string path = folder_ + "/five";
  ASSERT_TRUE(WriteTextFile(path, "12345").ok());
  EXPECT_TRUE(ReadTextFile(path, 5).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(ReadTextFile(path, 4).status()));
  EXPECT_TRUE(absl::IsResourceExhausted(ReadTextFile("/dev/zero", 1 << 20).status()));
}

TEST(ProgressBarTest, WritesNothingToAFile) {
  std::FILE* file = std::tmpfile();
  ProgressBar("work", 2, file).Update(1);
  EXPECT_EQ(std::ftell(file), 0);
  std::fclose(file);
}

TEST(ProgressBarTest, DrawsOnATerminalAndErasesItself) {
  const int screen = posix_openpt(O_RDWR | O_NOCTTY);
  if (screen < 0 || unlockpt(screen) != 0) GTEST_SKIP() << "no pseudo-terminal is available";
  std::FILE* terminal = fdopen(open(ptsname(screen), O_WRONLY | O_NOCTTY), "w");
  ProgressBar("work", 4, terminal).Update(1, "a\033b");
  std::fclose(terminal);
  std::string shown;
  for (char c = 0; read(screen, &c, 1) == 1;) shown += c;
  close(screen);
  EXPECT_THAT(shown, HasSubstr("work [######                  ] 1/4"));
  EXPECT_THAT(shown, testing::EndsWith("a\\x1bb\r\033[K"));
}

}  // namespace
}  // namespace quire
