// Imports the input twice: as it is, and as a description with valid checksums around it, since no
// mutation gets past those.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kv_cache/export_format.h"
#include "quire/paged_kv_cache.h"
#include "quire/registry.h"
#include "tests/fuzz/fuzzer.h"

namespace quire {
namespace {

using Bytes = std::vector<std::byte>;

constexpr int32_t kDim = 8;

CacheOptions Options() {
  AttentionConfig full = {.query_heads = 1, .kv_heads = 1, .key_dim = kDim, .value_dim = kDim};
  full.page_size = 3;
  AttentionConfig windowed = full;
  windowed.window.left = 4;
  return {.groups = {{full, {0}, 20}, {windowed, {1}, 8}},
          .max_sequences = 2,
          .max_sequence_length = 100,
          .max_step_tokens = 1,
          .share_prefixes = true,
          .placeholder_ids = {9},
          .host_bytes = 4096};
}

Bytes AroundDescription(absl::Span<const std::byte> body, const CacheOptions& options) {
  const absl::StatusOr<Description> description = DecodeDescription(body, options);
  BlockSequence blocks = description.ok() ? BlockSequence(*description, options) : BlockSequence();
  Bytes stream;
  ChecksumChain checksums;
  const auto add = [&](Bytes record, size_t bytes) {
    record.resize(bytes + kChecksumBytes);
    checksums.Seal(absl::MakeSpan(record));
    stream.insert(stream.end(), record.begin(), record.end());
  };
  add(EncodePreamble({static_cast<uint32_t>(body.size()), blocks.TotalBytes(body.size())}),
      kPreambleBytes);
  add({body.begin(), body.end()}, body.size());
  while (const std::optional<Block> block = blocks.Next()) add({}, block->bytes);
  return stream;
}

void Continue(PagedKvCache& cache, SequenceId sequence) {
  const absl::StatusOr<StepId> step = cache.BeginStep({{sequence, {1}}});
  if (!step.ok()) return;  // It may have filled the cache.
  const std::vector<uint16_t> zeros(kDim);
  std::vector<uint16_t> output(kDim);
  const InputRows rows = DenseRows<const void>(zeros.data(), 1, kDim);
  const AttendArgs args = {.query = rows,
                           .output = DenseRows<void>(output.data(), 1, kDim),
                           .append = {.keys = rows, .values = rows}};
  for (const int32_t layer : {0, 1}) {
    Require(cache.Attend(*step, layer, args).ok(), "an import has every page that it needs");
  }
  Require(cache.Commit(*step).ok() || cache.Abort(*step).ok(), "a step ends");
}

void Import(PagedKvCache& cache, absl::Span<const std::byte> bytes) {
  const std::unique_ptr<SequenceImport> in = cache.Import();
  absl::Status status = in->Write(bytes.first(bytes.size() / 3));
  status.Update(in->Write(bytes.subspan(bytes.size() / 3)));
  const absl::StatusOr<Admission> made = in->Finish();
  Require(status.ok() || made.status() == status, "a failure is repeated");
  if (made.ok()) {
    Require(cache.Length(made->sequence).value() == made->cached_tokens, "the length is as told");
    const std::unique_ptr<SequenceExport> out = cache.Export(made->sequence).value();
    Bytes again(out->total_bytes());
    Require(out->Read(absl::MakeSpan(again)).value() == again.size(), "it can be exported");
    Continue(cache, made->sequence);
    Require(cache.Free(made->sequence).ok(), "it can be freed");
  } else {
    Require(absl::IsInvalidArgument(made.status()) || absl::IsResourceExhausted(made.status()),
            "a refusal blames the bytes or the room");
  }
  const CacheStats stats = cache.Stats();
  Require(stats.pages.in_use == 0 && stats.sequences == 0, "no page or sequence is left");
}

}  // namespace
}  // namespace quire

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto backend = quire::CreateBackend("reference").value();
  static const auto cache = quire::PagedKvCache::Create(*backend, quire::Options()).value();
  const absl::Span<const std::byte> input(reinterpret_cast<const std::byte*>(data), size);
  quire::Import(*cache, input);
  quire::Import(*cache, quire::AroundDescription(input, cache->options()));
  return 0;
}
