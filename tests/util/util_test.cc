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

std::string Utf16(std::string_view latin1, bool big_endian) {
  std::string bytes;
  for (const char letter : latin1) bytes += big_endian ? "\0"s + letter : letter + "\0"s;
  return bytes;
}

TEST(DecodeTextTest, EveryWayOfSavingReadsAlike) {
  for (const std::string& saved : {
           "token\n\xC3\xA9\n"s,
           "\xEF\xBB\xBFtoken\r\n\xC3\xA9\r\n"s,
           "token\r\xC3\xA9\r"s,
           "token\n\xE9\n"s,
           "\xFF\xFE" + Utf16("token\r\n\xE9\n", false),
           "\xFE\xFF" + Utf16("token\n\xE9\n", true),
           Utf16("token\n\xE9\n", false),
           Utf16("token\n\xE9\n", true),
       }) {
    EXPECT_EQ(DecodeText(saved).value(), "token\né\n") << Printable(saved);
  }
  EXPECT_EQ(DecodeText("").value(), "");
}

TEST(DecodeTextTest, EnglishWithOneAccentStaysUtf8) {
  const std::string text = "# the tokens of the tenants that are in the building\njosé abc\n";
  EXPECT_EQ(DecodeText(text).value(), text);
}

TEST(DecodeTextTest, ALongTextReadsAlikeWhereverItIsCutIntoPieces) {
  for (const size_t shift : {0, 1, 2, 3, 4, 5}) {
    const std::string start(65530 + shift, 'a');
    EXPECT_EQ(DecodeText(start + "😀\r\n\xE9").value(), start + "😀\né") << shift;
  }
}

TEST(DecodeTextTest, JoinsSurrogatePairsAndRefusesHalves) {
  EXPECT_EQ(DecodeText("\xFF\xFE\x3D\xD8\x00\xDE"s).value(), "😀");
  EXPECT_THAT(DecodeText("\xFF\xFE\x3D\xD8"s).status().ToString(), HasSubstr("before byte 4"));
  EXPECT_THAT(DecodeText("\xFF\xFE\x61\0b"s).status().ToString(), HasSubstr("before byte 5"));
}

TEST(QuoteTest, CutsALongValueBetweenCharacters) {
  const std::string start(47, 'a');
  EXPECT_EQ(Quote(start + "é"), "\"" + start + "...\"");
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
