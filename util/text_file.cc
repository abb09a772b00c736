#include "util/text_file.h"

#include <unicode/ucnv.h>
#include <unicode/ucnv_cb.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <new>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "util/status_macros.h"

namespace quire {
namespace {

namespace fs = std::filesystem;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

absl::Status FileError(const char* action, const std::string& path, int error) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", Printable(path)));
}

using Converter = icu::LocalUConverterPointer;

void ReadAsLatin1(const void* /*context*/, UConverterToUnicodeArgs* output, const char* bytes,
                  int32_t count, UConverterCallbackReason reason, UErrorCode* error) {
  if (reason > UCNV_IRREGULAR) return;  // The converter is being reset or closed.
  *error = U_ZERO_ERROR;
  const icu::UnicodeString text(bytes, count, "ISO-8859-1");
  ucnv_cbToUWriteUChars(output, text.getBuffer(), text.length(), 0, error);
}

// ICU's detector is asked only about UTF-16. Among 8-bit encodings it goes by the letters, and
// takes English in UTF-8 for Latin-1; nor could it know from a stream's start what comes later.
Converter OpenConverter(std::string_view start) {
  constexpr int32_t kLikely = 30;
  UErrorCode error = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&error));
  ucsdet_setText(detector.getAlias(), start.data(), static_cast<int32_t>(start.size()), &error);
  const UCharsetMatch* match = ucsdet_detect(detector.getAlias(), &error);
  const char* name = match != nullptr ? ucsdet_getName(match, &error) : "";
  const bool wide =
      absl::StartsWith(name, "UTF-16") && ucsdet_getConfidence(match, &error) >= kLikely;
  error = U_ZERO_ERROR;
  Converter converter(ucnv_open(wide ? name : "UTF-8", &error));
  ucnv_setToUCallBack(converter.getAlias(), wide ? UCNV_TO_U_CALLBACK_STOP : ReadAsLatin1, nullptr,
                      nullptr, nullptr, &error);
  return converter;
}

class DecodingStream final : public TextStream {
 public:
  explicit DecodingStream(File file) : file_(std::move(file)) {}

  absl::StatusOr<std::string> Read() override {
    std::string text;
    while (text.empty() && !std::feof(file_.get())) {
      std::string bytes(kPieceBytes, 0);
      bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file_.get()));
      if (std::ferror(file_.get())) return absl::ErrnoToStatus(errno, "it cannot be read");
      QUIRE_ASSIGN_OR_RETURN(text, Decode(bytes));
      UnifyLineEnds(text);
    }
    return text;
  }

  size_t bytes_read() const override { return bytes_read_; }

 private:
  static constexpr size_t kPieceBytes = 1 << 16;

  absl::StatusOr<std::string> Decode(std::string_view bytes) {
    const bool first = converter_.isNull();
    if (first) converter_ = OpenConverter(bytes.substr(0, 1024));
    std::u16string units(bytes.size() + 4, 0);  // With the rest of a character that was cut.
    const char* next = bytes.data();
    char16_t* end = units.data();
    UErrorCode error = U_ZERO_ERROR;
    ucnv_toUnicode(converter_.getAlias(), &end, end + units.size(), &next, next + bytes.size(),
                   nullptr, std::feof(file_.get()) != 0, &error);
    bytes_read_ += next - bytes.data();
    if (U_FAILURE(error)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "its UTF-16 is damaged before byte %d; save it again as UTF-8", bytes_read_));
    }
    const char16_t* begin = units.data() + (first && units.front() == u'\uFEFF' ? 1 : 0);
    std::string text;
    return icu::UnicodeString(begin, static_cast<int32_t>(end - begin)).toUTF8String(text);
  }

  void UnifyLineEnds(std::string& text) {
    size_t length = 0;
    for (const char letter : text) {
      if (letter != '\n' || !after_return_) text[length++] = letter == '\r' ? '\n' : letter;
      after_return_ = letter == '\r';
    }
    text.resize(length);
  }

  const File file_;
  Converter converter_;
  size_t bytes_read_ = 0;
  bool after_return_ = false;
};

absl::StatusOr<std::string> ReadAll(TextStream& stream, size_t max_bytes) {
  std::string text;
  while (true) {
    QUIRE_ASSIGN_OR_RETURN(const std::string piece, stream.Read());
    if (stream.bytes_read() > max_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("it is larger than the limit of %d bytes", max_bytes));
    }
    if (piece.empty()) return text;
    text += piece;
  }
}

bool WriteAll(std::FILE* file, std::string_view text) {
  return file != nullptr && std::fwrite(text.data(), 1, text.size(), file) == text.size() &&
         std::fflush(file) == 0;
}

// A device, pipe or link must be written through, because renaming over it would replace it.
bool IsReplaceable(const std::string& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  return !fs::exists(status) || fs::is_regular_file(status);
}

}  // namespace

absl::StatusOr<std::unique_ptr<TextStream>> TextStream::Open(const std::string& path) {
  File file(std::fopen(path.c_str(), "rb"));
  if (!file) return FileError("read", path, errno);
  return std::make_unique<DecodingStream>(std::move(file));
}

std::unique_ptr<TextStream> TextStream::Over(std::string_view bytes) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is passed too.
  File file(fmemopen(const_cast<char*>(bytes.data()), bytes.size(), "rb"));
  if (!file) throw std::bad_alloc();
  return std::make_unique<DecodingStream>(std::move(file));
}

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  return ReadAll(*TextStream::Over(bytes), bytes.size());
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path, size_t max_bytes) {
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<TextStream> stream, TextStream::Open(path));
  absl::StatusOr<std::string> text = ReadAll(*stream, max_bytes);
  if (text.ok()) return text;
  return absl::Status(text.status().code(),
                      absl::StrCat(Printable(path), ": ", text.status().message()));
}

absl::Status CheckWritable(const std::string& path) {
  if (path == "-") return absl::OkStatus();
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return FileError("write", path, EISDIR);
  const fs::path needed =
      IsReplaceable(path) ? fs::absolute(path, ignored).parent_path() : fs::path(path);
  return access(needed.c_str(), W_OK) == 0 ? absl::OkStatus() : FileError("write", path, errno);
}

absl::Status WriteTextFile(const std::string& path, std::string_view text) {
  if (path == "-") {
    return WriteAll(stdout, text) ? absl::OkStatus() : FileError("write", "standard output", errno);
  }
  const bool replace = IsReplaceable(path);
  const std::string draft = replace ? absl::StrCat(path, ".", getpid(), ".tmp") : path;
  const File file(std::fopen(draft.c_str(), "wb"));
  if (WriteAll(file.get(), text) && (!replace || std::rename(draft.c_str(), path.c_str()) == 0)) {
    return absl::OkStatus();
  }
  const int error = errno;
  if (replace) std::remove(draft.c_str());
  return FileError("write", path, error);
}

}  // namespace quire
