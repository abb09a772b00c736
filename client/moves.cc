#include "client/moves.h"

#include <algorithm>
#include <cstddef>
#include <deque>
#include <string>
#include <utility>

#include "util/status_macros.h"

namespace quire {
namespace {

constexpr size_t kPiecesInFlight = 8;
// A session has one export and one import at a time, so any number will do.
constexpr uint64_t kNumber = 0;

// Requests whose responses are collected in order. The destructor collects the rest.
class Pipeline {
 public:
  explicit Pipeline(ClientSession& session) : session_(session) {}
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline() {
    while (!empty()) Collect().IgnoreError();
  }

  bool empty() const { return tickets_.empty(); }
  bool full() const { return tickets_.size() >= kPiecesInFlight; }

  void Send(v1::SessionRequest request) { tickets_.push_back(session_.Send(std::move(request))); }

  absl::StatusOr<v1::SessionResponse> Collect() {
    const Ticket oldest = tickets_.front();
    tickets_.pop_front();
    return session_.Wait(oldest);
  }

 private:
  ClientSession& session_;
  std::deque<Ticket> tickets_;
};

absl::Status ReadPieces(ClientSession& session, const v1::ExportSize& size,
                        const std::function<absl::Status(std::string_view)>& sink) {
  v1::SessionRequest read;
  read.mutable_read_export()->set_number(kNumber);
  Pipeline pipeline(session);
  for (uint64_t asked = 0; asked < size.total_bytes() || !pipeline.empty();) {
    for (; asked < size.total_bytes() && !pipeline.full(); asked += size.piece_bytes())
      pipeline.Send(read);
    QUIRE_ASSIGN_OR_RETURN(const v1::SessionResponse response, pipeline.Collect());
    QUIRE_RETURN_IF_ERROR(sink(response.piece()));
  }
  return absl::OkStatus();
}

absl::Status WritePieces(ClientSession& session, size_t piece_bytes,
                         const std::function<absl::StatusOr<std::string_view>()>& source) {
  Pipeline pipeline(session);
  for (std::string_view bytes;; bytes.remove_prefix(std::min(bytes.size(), piece_bytes))) {
    if (bytes.empty()) {
      QUIRE_ASSIGN_OR_RETURN(bytes, source());
      if (bytes.empty()) break;
    }
    if (pipeline.full()) QUIRE_RETURN_IF_ERROR(pipeline.Collect().status());
    v1::SessionRequest write;
    write.mutable_write_import()->set_number(kNumber);
    write.mutable_write_import()->set_data(std::string(bytes.substr(0, piece_bytes)));
    pipeline.Send(std::move(write));
  }
  while (!pipeline.empty()) QUIRE_RETURN_IF_ERROR(pipeline.Collect().status());
  return absl::OkStatus();
}

absl::StatusOr<v1::SessionResponse> Ask(ClientSession& session, const v1::SessionRequest& request) {
  return session.Wait(session.Send(request));
}

}  // namespace

absl::Status ExportSequence(ClientSession& session, uint64_t sequence,
                            const std::function<absl::Status(std::string_view)>& sink) {
  v1::SessionRequest request;
  request.mutable_begin_export()->set_number(kNumber);
  request.mutable_begin_export()->set_sequence(sequence);
  QUIRE_ASSIGN_OR_RETURN(const v1::SessionResponse begun, Ask(session, request));
  absl::Status status = ReadPieces(session, begun.export_size(), sink);
  if (!status.ok()) {
    request.mutable_abort_export()->set_number(kNumber);
    Ask(session, request).IgnoreError();  // Its last piece may have ended it.
  }
  return status;
}

absl::StatusOr<int32_t> ImportSequence(
    ClientSession& session, uint64_t sequence, int64_t max_message_bytes,
    const std::function<absl::StatusOr<std::string_view>()>& source) {
  v1::SessionRequest request;
  request.mutable_begin_import()->set_number(kNumber);
  QUIRE_RETURN_IF_ERROR(Ask(session, request).status());
  if (absl::Status status =
          WritePieces(session, std::min(kImportPieceBytes, max_message_bytes / 2), source);
      !status.ok()) {
    request.mutable_abort_import()->set_number(kNumber);
    Ask(session, request).IgnoreError();  // The stream may have ended, and the import with it.
    return status;
  }
  request.mutable_finish_import()->set_number(kNumber);
  request.mutable_finish_import()->set_sequence(sequence);
  QUIRE_ASSIGN_OR_RETURN(const v1::SessionResponse finished, Ask(session, request));
  return finished.length();
}

}  // namespace quire
