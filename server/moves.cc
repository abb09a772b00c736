#include "server/moves.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/exchange.h"
#include "util/status_macros.h"

namespace quire {

template <typename Stream>
absl::Status Moves::Slot<Stream>::CheckFree() const {
  if (stream == nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s %d is open, and a session has one at a time; finish or abort it first", kind, number));
}

template <typename Stream>
absl::Status Moves::Slot<Stream>::CheckHolds(uint64_t wanted) const {
  if (stream != nullptr && number == wanted) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrFormat("number is %d, which is not an open %s; begin it first", wanted, kind));
}

uint64_t Moves::piece_bytes() const {
  return std::min(kMaxUnreservedBytes / 2, limits_.max_message_bytes() - kResponseFramingBytes);
}

absl::Status Moves::BeginExport(uint64_t number, SequenceId sequence, v1::ExportSize& size) {
  QUIRE_RETURN_IF_ERROR(export_.CheckFree());
  QUIRE_ASSIGN_OR_RETURN(export_.stream, cache_.Export(sequence));
  export_.number = number;
  unread_bytes_ = export_.stream->total_bytes();
  size.set_total_bytes(unread_bytes_);
  size.set_piece_bytes(piece_bytes());
  return absl::OkStatus();
}

absl::Status Moves::ReadExport(uint64_t number, std::string& piece) {
  QUIRE_RETURN_IF_ERROR(export_.CheckHolds(number));
  piece.resize(std::min(piece_bytes(), unread_bytes_));
  unread_bytes_ -= piece.size();
  absl::Status status =
      export_.stream->Read({reinterpret_cast<std::byte*>(piece.data()), piece.size()}).status();
  if (!status.ok() || unread_bytes_ == 0) export_.stream.reset();
  return status;
}

absl::Status Moves::AbortExport(uint64_t number) {
  QUIRE_RETURN_IF_ERROR(export_.CheckHolds(number));
  export_.stream.reset();
  return absl::OkStatus();
}

absl::Status Moves::BeginImport(uint64_t number, ImportOptions options) {
  QUIRE_RETURN_IF_ERROR(import_.CheckFree());
  if (limits_.max_import_bytes() > 0) {
    options.max_bytes = std::min<uint64_t>(options.max_bytes, limits_.max_import_bytes());
  }
  import_.stream = cache_.Import(options);
  import_.number = number;
  return absl::OkStatus();
}

absl::Status Moves::WriteImport(uint64_t number, const std::string& data) {
  QUIRE_RETURN_IF_ERROR(import_.CheckHolds(number));
  return import_.stream->Write({reinterpret_cast<const std::byte*>(data.data()), data.size()});
}

absl::StatusOr<std::unique_ptr<SequenceImport>> Moves::EndImport(uint64_t number) {
  QUIRE_RETURN_IF_ERROR(import_.CheckHolds(number));
  return std::move(import_.stream);
}

}  // namespace quire
