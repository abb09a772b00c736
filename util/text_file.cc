#include "util/text_file.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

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

void AppendUtf8(uint32_t code, std::string& text) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  constexpr std::array<uint32_t, 4> kLeadBits = {0, 0xC0, 0xE0, 0xF0};
  const int trailing = 1 + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(kLeadBits[trailing] | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

absl::StatusOr<std::string> FromUtf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> uint32_t {
    if (at + 1 >= bytes.size()) return 0;
    return static_cast<uint8_t>(bytes[at + !big_endian]) << 8 |
           static_cast<uint8_t>(bytes[at + big_endian]);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10 == 0xD800 >> 10 && unit(at + 2) >> 10 == 0xDC00 >> 10) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    } else if (code >> 11 == 0xD800 >> 11 || at + 1 == bytes.size()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("its UTF-16 is damaged at byte %d; save it again as UTF-8", at));
    }
    AppendUtf8(code, text);
  }
  return text;
}

bool IsUtf8(std::string_view bytes) {
  int owed = 0;  // Continuation bytes that the current character still needs.
  for (const uint8_t byte : bytes) {
    if ((byte >> 6 == 2) != (owed > 0) || byte > 0xF4) return false;
    owed = owed > 0 ? owed - 1 : (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
  }
  return owed == 0;
}

absl::StatusOr<std::string> ToUtf8(std::string_view bytes) {
  // Our formats start with ASCII, so a zero in the first two bytes gives unmarked UTF-16 away.
  if (bytes.size() >= 2) {
    if (bytes.starts_with("\xFE\xFF") || bytes[0] == 0) return FromUtf16(bytes, true);
    if (bytes.starts_with("\xFF\xFE") || bytes[1] == 0) return FromUtf16(bytes, false);
  }
  if (IsUtf8(bytes)) return std::string(bytes);
  std::string text;
  for (const uint8_t byte : bytes) AppendUtf8(byte, text);
  return text;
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

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  absl::StatusOr<std::string> decoded = ToUtf8(bytes);
  if (!decoded.ok()) return decoded;
  std::string& text = *decoded;
  size_t length = 0;
  for (size_t at = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] == '\n') continue;
    text[length++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(length);
  return decoded;
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path, size_t max_bytes) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) return FileError("read", path, errno);
  std::error_code not_regular;
  const uintmax_t size = fs::file_size(path, not_regular);
  bool too_large = !not_regular && size > max_bytes;
  std::string bytes;
  std::array<char, 1 << 16> chunk;
  while (!too_large && !std::feof(file.get())) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get())) return FileError("read", path, errno);
    too_large = bytes.size() > max_bytes;
  }
  if (too_large) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s is larger than the limit of %d bytes", Printable(path), max_bytes));
  }
  absl::StatusOr<std::string> text = DecodeText(bytes);
  if (text.ok()) return text;
  return absl::InvalidArgumentError(absl::StrCat(Printable(path), ": ", text.status().message()));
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

std::string Printable(std::string_view text) {
  std::string printable;
  for (const uint8_t byte : text) {
    if (byte < 0x20 || byte == 0x7F) {
      absl::StrAppendFormat(&printable, "\\x%02x", byte);
    } else {
      printable += static_cast<char>(byte);
    }
  }
  return printable;
}

}  // namespace quire
