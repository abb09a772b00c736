#include "client/client_session.h"

#include <string>
#include <utility>

namespace quire {
namespace {

void Fill(const Slice& from, v1::RegionSlice& to) {
  to.set_region(from.region);
  to.set_offset(from.offset);
  to.set_size(from.size);
}

void Fill(const TensorSource& from, v1::Tensor& to) {
  if (from.slice) Fill(*from.slice, *to.mutable_slice());
  if (!from.bytes.empty()) {
    to.mutable_data()->assign(reinterpret_cast<const char*>(from.bytes.data()), from.bytes.size());
  }
}

template <typename Message>
void FillPrompt(absl::Span<const int32_t> prompt, std::string_view salt,
                absl::Span<const v1::Content> content, Message& to) {
  to.mutable_tokens()->Add(prompt.begin(), prompt.end());
  to.set_salt(std::string(salt));
  to.mutable_content()->Add(content.begin(), content.end());
}

v1::SessionRequest RegisterRequest(uint64_t region, uint64_t size) {
  v1::SessionRequest request;
  request.mutable_register_region()->set_region(region);
  request.mutable_register_region()->set_size(size);
  return request;
}

}  // namespace

Ticket ClientSession::Admit(uint64_t sequence, absl::Span<const int32_t> prompt,
                            std::string_view salt, absl::Span<const v1::Content> content) {
  v1::SessionRequest request;
  request.mutable_admit()->set_sequence(sequence);
  FillPrompt(prompt, salt, content, *request.mutable_admit());
  return Send(std::move(request));
}

Ticket ClientSession::Lookup(absl::Span<const int32_t> prompt, std::string_view salt,
                             absl::Span<const v1::Content> content) {
  v1::SessionRequest request;
  FillPrompt(prompt, salt, content, *request.mutable_lookup());
  return Send(std::move(request));
}

Ticket ClientSession::GetLength(uint64_t sequence) {
  v1::SessionRequest request;
  request.mutable_get_length()->set_sequence(sequence);
  return Send(std::move(request));
}

Ticket ClientSession::DropPrefixes() {
  v1::SessionRequest request;
  request.mutable_drop_prefixes();
  return Send(std::move(request));
}

Ticket ClientSession::BeginStep(uint64_t step, absl::Span<const SessionEntry> entries) {
  v1::SessionRequest request;
  v1::BeginStep& begin = *request.mutable_begin_step();
  begin.set_step(step);
  for (const SessionEntry& entry : entries) {
    v1::BeginStep::Entry& added = *begin.add_entries();
    added.set_sequence(entry.sequence);
    added.mutable_tokens()->Add(entry.tokens.begin(), entry.tokens.end());
    added.mutable_tree_mask()->Add(entry.tree_mask.begin(), entry.tree_mask.end());
  }
  return Send(std::move(request));
}

Ticket ClientSession::Attend(uint64_t step, int32_t layer, const LayerTensors& tensors) {
  v1::SessionRequest request;
  v1::AttendLayer& attend = *request.mutable_attend_layer();
  attend.set_step(step);
  attend.set_layer(layer);
  Fill(tensors.query, *attend.mutable_query());
  Fill(tensors.key, *attend.mutable_key());
  Fill(tensors.value, *attend.mutable_value());
  attend.set_return_lse(tensors.return_lse);
  if (tensors.output) Fill(*tensors.output, *attend.mutable_output());
  if (tensors.lse) Fill(*tensors.lse, *attend.mutable_lse());
  return Send(std::move(request));
}

Ticket ClientSession::Commit(uint64_t step, absl::Span<const int32_t> keep_counts) {
  v1::SessionRequest request;
  request.mutable_commit()->set_step(step);
  request.mutable_commit()->mutable_keep_counts()->Add(keep_counts.begin(), keep_counts.end());
  return Send(std::move(request));
}

Ticket ClientSession::CommitPaths(uint64_t step,
                                  absl::Span<const absl::Span<const int32_t>> paths) {
  v1::SessionRequest request;
  request.mutable_commit()->set_step(step);
  for (const absl::Span<const int32_t> path : paths) {
    request.mutable_commit()->add_paths()->mutable_indices()->Add(path.begin(), path.end());
  }
  return Send(std::move(request));
}

Ticket ClientSession::Abort(uint64_t step) {
  v1::SessionRequest request;
  request.mutable_abort()->set_step(step);
  return Send(std::move(request));
}

Ticket ClientSession::Fork(uint64_t parent, uint64_t child) {
  v1::SessionRequest request;
  request.mutable_fork()->set_parent(parent);
  request.mutable_fork()->set_child(child);
  return Send(std::move(request));
}

Ticket ClientSession::Truncate(uint64_t sequence, int32_t length) {
  v1::SessionRequest request;
  request.mutable_truncate()->set_sequence(sequence);
  request.mutable_truncate()->set_length(length);
  return Send(std::move(request));
}

Ticket ClientSession::Free(uint64_t sequence) {
  v1::SessionRequest request;
  request.mutable_free()->set_sequence(sequence);
  return Send(std::move(request));
}

Ticket ClientSession::ConfigureLayer(v1::ConfigureLayer parameters) {
  v1::SessionRequest request;
  *request.mutable_configure_layer() = std::move(parameters);
  return Send(std::move(request));
}

Ticket ClientSession::RegisterSharedMemory(uint64_t region, std::string_view name, uint64_t size) {
  v1::SessionRequest request = RegisterRequest(region, size);
  request.mutable_register_region()->set_shared_memory_name(std::string(name));
  return Send(std::move(request));
}

Ticket ClientSession::RegisterCudaIpc(uint64_t region, std::string_view handle, uint64_t size) {
  v1::SessionRequest request = RegisterRequest(region, size);
  request.mutable_register_region()->set_cuda_ipc_handle(std::string(handle));
  return Send(std::move(request));
}

Ticket ClientSession::UnregisterRegion(uint64_t region) {
  v1::SessionRequest request;
  request.mutable_unregister_region()->set_region(region);
  return Send(std::move(request));
}

}  // namespace quire
