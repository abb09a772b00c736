// SequenceExport and SequenceImport. Each has two pinned buffers, so that the device copies one
// block while the host checksums another.

#include "quire/sequence_stream.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kv_cache/cache_core.h"
#include "kv_cache/cache_options.h"
#include "kv_cache/export_format.h"
#include "kv_cache/hashes.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

enum class Direction : uint8_t { kToHost, kToDevice };

// Carries the blocks of one sequence between its pages and the host.
class Shuttle {
 public:
  explicit Shuttle(CacheCore& core) : core_(core) {}
  Shuttle(const Shuttle&) = delete;
  Shuttle& operator=(const Shuttle&) = delete;
  ~Shuttle() { Abandon(); }

  Sequence& sequence() { return sequence_; }

  absl::Status BorrowBuffers(const BlockSequence& blocks) {
    for (PinnedPool::Lease& buffer : buffers_) {
      QUIRE_ASSIGN_OR_RETURN(buffer,
                             core_.pinned().Borrow(blocks.largest_bytes() + kChecksumBytes));
    }
    return absl::OkStatus();
  }

  // Where block `number` lies with its checksum, once the last copy of that buffer has ended.
  absl::StatusOr<absl::Span<std::byte>> Await(int64_t number, const Block& block) {
    const PinnedPool::Block& buffer = *buffers_[number % 2];
    QUIRE_RETURN_IF_ERROR(buffer.last_copy->Synchronize());
    return absl::MakeSpan(buffer.memory.get(), block.bytes + kChecksumBytes);
  }

  // Rows before the sequence's first page are skipped.
  absl::Status Copy(int64_t number, const Block& block, Direction direction, Stream stream) {
    const PinnedPool::Block& buffer = *buffers_[number % 2];
    const SequenceTable& table = sequence_.tables[block.group];
    const AttentionConfig& config = core_.options().groups[block.group].config;
    const size_t row_bytes = RowBytes(config);
    const int32_t first = std::max(block.begin, table.first_live * config.page_size);
    std::vector<Device::Transfer> transfers;
    std::byte* rows = buffer.memory.get();
    for (const int32_t layer : core_.memory().LayersOf(block.group)) {
      for (int32_t position = first; position < block.end;) {
        const int32_t offset = position % config.page_size;
        const int32_t count = std::min(config.page_size - offset, block.end - position);
        std::byte* page =
            core_.memory().DevicePiece(layer, table.pages[position / config.page_size]);
        std::byte* to = page + offset * row_bytes;
        std::byte* from = rows + (position - block.begin) * row_bytes;
        if (direction == Direction::kToHost) std::swap(to, from);
        transfers.push_back({to, from, count * row_bytes});
        position += count;
      }
      rows += (block.end - block.begin) * row_bytes;
    }
    absl::Status status = core_.device().CopyMany(transfers, stream);
    status.Update(buffer.last_copy->Record(stream));  // Some may be enqueued despite a failure.
    return status;
  }

  absl::Status AwaitAll() {
    absl::Status status;
    for (const PinnedPool::Lease& buffer : buffers_) {
      if (buffer != nullptr) status.Update(buffer->last_copy->Synchronize());
    }
    return status;
  }

  // Gives back the buffers, and the pages if it still has them.
  void Abandon() {
    AwaitAll().IgnoreError();  // A device that has failed copies nothing.
    buffers_ = {};
    core_.WithBlocks([&](BlockManager& blocks) { blocks.Discard(sequence_); });
  }

 private:
  CacheCore& core_;
  Sequence sequence_;
  std::array<PinnedPool::Lease, 2> buffers_;
};

// ---- Export ----

Description Describe(const Sequence& sequence, int32_t page_size) {
  Description description;
  for (int32_t group = 0; group < std::ssize(sequence.tables); ++group) {
    description.groups.push_back({group, sequence.tables[group].FirstHeldPosition(page_size)});
  }
  description.salt = sequence.origin->salt;
  description.adapter = sequence.origin->adapter;
  description.settings = sequence.settings;
  description.shared_end = sequence.shared_end;
  for (const OwnedContent& item : sequence.origin->content) {
    description.content.push_back({item.position, item.length, item.digest});
  }
  description.tokens = sequence.tokens.All();
  return description;
}

class Exporter final : public SequenceExport {
 public:
  explicit Exporter(CacheCore& core) : core_(core), shuttle_(core) {}

  absl::Status Start(SequenceId id) {
    QUIRE_ASSIGN_OR_RETURN(shuttle_.sequence(), core_.WithBlocks([&](BlockManager& blocks) {
      return blocks.Snapshot(id);
    }));
    const CacheOptions& options = core_.options();
    const Description description =
        Describe(shuttle_.sequence(), options.groups[0].config.page_size);
    if (description.salt.size() > kMaxExportedSaltBytes) {
      return InvalidArgument("the sequence's salt has %d bytes, but an export holds at most %d",
                             description.salt.size(), kMaxExportedSaltBytes);
    }
    blocks_ = BlockSequence(description, options);
    std::vector<std::byte> described = EncodeDescription(description, options);
    const auto description_bytes = static_cast<uint32_t>(described.size() - kChecksumBytes);
    total_bytes_ = blocks_.TotalBytes(description_bytes);
    head_ = EncodePreamble({description_bytes, total_bytes_});
    checksums_.Seal(absl::MakeSpan(head_));
    checksums_.Seal(absl::MakeSpan(described));
    head_.insert(head_.end(), described.begin(), described.end());
    unread_ = head_;
    return shuttle_.BorrowBuffers(blocks_);
  }

  uint64_t total_bytes() const override { return total_bytes_; }

  absl::StatusOr<size_t> Read(absl::Span<std::byte> buffer) override {
    size_t filled = 0;
    while (failure_.ok() && filled < buffer.size() && read_ < total_bytes_) {
      if (unread_.empty()) failure_ = TurnToNextBlock();
      const size_t count = std::min(unread_.size(), buffer.size() - filled);
      std::copy_n(unread_.begin(), count, buffer.begin() + filled);
      unread_.remove_prefix(count);
      filled += count;
      read_ += count;
    }
    QUIRE_RETURN_IF_ERROR(failure_);
    return filled;
  }

 private:
  absl::Status FetchNextBlock() {
    const std::optional<Block> block = blocks_.Next();
    if (!block) return absl::OkStatus();
    fetched_ = *block;
    return shuttle_.Copy(fetches_++, fetched_, Direction::kToHost, stream_);
  }

  absl::Status TurnToNextBlock() {
    if (fetches_ == 0) {
      QUIRE_ASSIGN_OR_RETURN(CacheCore::Lock lock, core_.LockStore());
      QUIRE_RETURN_IF_ERROR(core_.DoChores(lock));
      QUIRE_ASSIGN_OR_RETURN(stream_, core_.store(lock).SideStream());
      lock.unlock();
      QUIRE_RETURN_IF_ERROR(FetchNextBlock());
    }
    QUIRE_ASSIGN_OR_RETURN(const absl::Span<std::byte> record,
                           shuttle_.Await(fetches_ - 1, fetched_));
    QUIRE_RETURN_IF_ERROR(FetchNextBlock());
    checksums_.Seal(record);
    unread_ = record;
    return absl::OkStatus();
  }

  CacheCore& core_;
  Shuttle shuttle_;
  BlockSequence blocks_;
  ChecksumChain checksums_;
  std::vector<std::byte> head_;  // The preamble and the description.
  absl::Span<const std::byte> unread_;
  uint64_t total_bytes_ = 0;
  uint64_t read_ = 0;
  Stream stream_;
  int64_t fetches_ = 0;
  Block fetched_;  // The latest.
  absl::Status failure_;
};

// ---- Import ----

class Importer final : public SequenceImport {
 public:
  Importer(CacheCore& core, const ImportOptions& options)
      : core_(core),
        shuttle_(core),
        tenant_(options.tenant),
        adapter_(options.adapter),
        quota_(options.quota),
        max_bytes_(options.max_bytes) {
    ExpectHead(kPreambleBytes);
  }

  absl::Status Write(absl::Span<const std::byte> bytes) override {
    while (failure_.ok() && !bytes.empty()) Check(Take(bytes));
    return failure_;
  }

  absl::StatusOr<Admission> Finish() override {
    QUIRE_RETURN_IF_ERROR(failure_);
    absl::StatusOr<Admission> admission = MakeSequence();
    Check(admission.ok() ? absl::FailedPreconditionError("the import has finished; start another")
                         : admission.status());
    return admission;
  }

 private:
  enum class Stage : uint8_t { kPreamble, kDescription, kBlocks, kEnd };

  void Check(absl::Status status) {
    failure_ = std::move(status);
    if (!failure_.ok()) shuttle_.Abandon();
  }

  void ExpectHead(size_t bytes) {
    head_.resize(bytes + kChecksumBytes);
    record_ = absl::MakeSpan(head_);
  }

  // Takes what the current record lacks off the front of `bytes`.
  absl::Status Take(absl::Span<const std::byte>& bytes) {
    if (stage_ == Stage::kEnd) {
      return InvalidArgument("more follows the export's %d bytes; import one export at a time",
                             received_);
    }
    const size_t count = std::min(bytes.size(), record_.size() - filled_);
    std::memcpy(record_.data() + filled_, bytes.data(), count);
    bytes.remove_prefix(count);
    filled_ += count;
    received_ += count;
    if (stage_ == Stage::kPreamble) QUIRE_RETURN_IF_ERROR(CheckMagic(record_.first(filled_)));
    if (filled_ < record_.size()) return absl::OkStatus();

    filled_ = 0;
    if (!checksums_.Verify(record_)) {
      return InvalidArgument(
          "the export is corrupted: bytes %d to %d fail their checksum; copy or export it again",
          received_ - record_.size(), received_ - 1);
    }
    const absl::Span<const std::byte> body = record_.first(record_.size() - kChecksumBytes);
    if (stage_ == Stage::kPreamble) return TakePreamble(body);
    QUIRE_RETURN_IF_ERROR(stage_ == Stage::kDescription ? TakeDescription(body) : StoreBlock());
    return ExpectBlock();
  }

  absl::Status TakePreamble(absl::Span<const std::byte> bytes) {
    QUIRE_ASSIGN_OR_RETURN(preamble_, DecodePreamble(bytes, core_.options()));
    if (preamble_.total_bytes > max_bytes_) {
      return InvalidArgument("the export has %d bytes, but an import may have at most %d",
                             preamble_.total_bytes, max_bytes_);
    }
    stage_ = Stage::kDescription;
    ExpectHead(preamble_.description_bytes);
    return absl::OkStatus();
  }

  absl::Status TakeDescription(absl::Span<const std::byte> bytes) {
    QUIRE_ASSIGN_OR_RETURN(const Description description,
                           DecodeDescription(bytes, core_.options()));
    if (description.adapter != Checksum(AsBytes(adapter_))) {
      return InvalidArgument(
          "the export was computed under another adapter or other layer settings than the "
          "importer's; give it the same");
    }
    blocks_ = BlockSequence(description, core_.options());
    if (const uint64_t implied = blocks_.TotalBytes(bytes.size());
        implied != preamble_.total_bytes) {
      return InvalidArgument("the export is malformed: it claims %d bytes, but describes %d",
                             preamble_.total_bytes, implied);
    }
    QUIRE_ASSIGN_OR_RETURN(shuttle_.sequence(), core_.WithBlocks([&](BlockManager& blocks) {
      return blocks.Expect(description, {tenant_, adapter_, quota_});
    }));
    return shuttle_.BorrowBuffers(blocks_);
  }

  absl::Status ExpectBlock() {
    const std::optional<Block> block = blocks_.Next();
    stage_ = block ? Stage::kBlocks : Stage::kEnd;
    if (!block) return absl::OkStatus();
    block_ = *block;
    QUIRE_ASSIGN_OR_RETURN(record_, shuttle_.Await(stored_, block_));
    return absl::OkStatus();
  }

  // Takes the pages of `group` up to position `end`, and returns the stream that may write them.
  absl::StatusOr<Stream> TakePages(int32_t group, int32_t end) {
    QUIRE_ASSIGN_OR_RETURN(const CacheCore::Lock lock, core_.LockStore());
    absl::Status room;
    QUIRE_RETURN_IF_ERROR(core_.DoChores(
        lock, [&](BlockManager& blocks) { room = blocks.Grow(shuttle_.sequence(), group, end); }));
    QUIRE_RETURN_IF_ERROR(room);
    return core_.store(lock).SideStream();
  }

  absl::Status StoreBlock() {
    QUIRE_ASSIGN_OR_RETURN(const Stream stream, TakePages(block_.group, block_.end));
    return shuttle_.Copy(stored_++, block_, Direction::kToDevice, stream);
  }

  // Slots before the first row that came are masked, but a weight of 0 would not hide a NaN there.
  absl::Status ClearMissingRows(int32_t group) {
    const SequenceTable& table = shuttle_.sequence().tables[group];
    const AttentionConfig& config = core_.options().groups[group].config;
    const int32_t missing = table.first_written - table.first_live * config.page_size;
    if (missing <= 0) return absl::OkStatus();
    QUIRE_ASSIGN_OR_RETURN(const Stream stream, TakePages(group, table.first_written));
    absl::Status status;
    for (const int32_t layer : core_.memory().LayersOf(group)) {
      status.Update(core_.device().Fill(core_.memory().DevicePiece(layer, table.live().front()), 0,
                                        missing * RowBytes(config), stream));
    }
    status.Update(core_.device().Synchronize(stream));
    return status;
  }

  absl::StatusOr<Admission> MakeSequence() {
    if (stage_ == Stage::kPreamble) {
      return InvalidArgument("the export is cut short: it ends after %d bytes; copy it again",
                             received_);
    }
    if (stage_ != Stage::kEnd) {
      return InvalidArgument("the export is cut short: it ends after %d of %d bytes; copy it again",
                             received_, preamble_.total_bytes);
    }
    Sequence& sequence = shuttle_.sequence();
    for (int32_t group = 0; group < std::ssize(sequence.tables); ++group) {
      QUIRE_RETURN_IF_ERROR(ClearMissingRows(group));
    }
    QUIRE_RETURN_IF_ERROR(shuttle_.AwaitAll());
    Admission admission = {.cached_tokens = sequence.length};
    QUIRE_ASSIGN_OR_RETURN(admission.sequence, core_.WithBlocks([&](BlockManager& blocks) {
      return blocks.Adopt(sequence);
    }));
    core_.DoChoresUnlessBusy().IgnoreError();  // The next call on the store repeats a failure.
    return admission;
  }

  CacheCore& core_;
  Shuttle shuttle_;
  const std::string tenant_;
  const std::string adapter_;
  const std::shared_ptr<PageQuota> quota_;
  const uint64_t max_bytes_;

  Stage stage_ = Stage::kPreamble;
  std::vector<std::byte> head_;   // The preamble, and then the description.
  absl::Span<std::byte> record_;  // Where the one that is arriving goes.
  size_t filled_ = 0;
  uint64_t received_ = 0;
  ChecksumChain checksums_;
  Preamble preamble_;
  BlockSequence blocks_;
  Block block_;
  int64_t stored_ = 0;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SequenceExport>> StartExport(CacheCore& core, SequenceId id) {
  auto exporter = std::make_unique<Exporter>(core);
  QUIRE_RETURN_IF_ERROR(exporter->Start(id));
  return exporter;
}

std::unique_ptr<SequenceImport> StartImport(CacheCore& core, const ImportOptions& options) {
  return std::make_unique<Importer>(core, options);
}

}  // namespace quire
