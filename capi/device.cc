// The C functions for memory, streams, events and graphs.

#include "quire/device.h"

#include <memory>
#include <utility>

#include "capi/boundary.h"
#include "quire.h"
#include "util/status_macros.h"

using quire::capi::Call;
using quire::capi::NewHandle;
using quire::capi::RunWork;
using quire::capi::SharedBackend;

struct quire_buffer {
  std::shared_ptr<SharedBackend> shared;
  quire::Buffer memory;
};

struct quire_stream {
  std::shared_ptr<SharedBackend> shared;
  std::unique_ptr<quire::OwnedStream> stream;
};

struct quire_event {
  std::shared_ptr<SharedBackend> shared;
  std::unique_ptr<quire::Event> event;
};

struct quire_graph {
  std::shared_ptr<SharedBackend> shared;
  std::unique_ptr<quire::Graph> graph;
};

namespace {

quire::Device& DeviceOf(const quire_backend* backend) { return backend->shared->backend->device(); }

}  // namespace

quire_status quire_buffer_create(quire_backend* backend, size_t bytes, quire_buffer** buffer,
                                 quire_error* error) {
  return Call(error, {{"backend", backend}, {"buffer", buffer}}, [&] {
    return NewHandle(backend->shared, DeviceOf(backend).Allocate(bytes), buffer);
  });
}

quire_status quire_buffer_create_pinned(quire_backend* backend, size_t bytes, quire_buffer** buffer,
                                        quire_error* error) {
  return Call(error, {{"backend", backend}, {"buffer", buffer}}, [&] {
    return NewHandle(backend->shared, DeviceOf(backend).AllocatePinned(bytes), buffer);
  });
}

void* quire_buffer_data(const quire_buffer* buffer) {
  return buffer != nullptr ? buffer->memory.get() : nullptr;
}

void quire_buffer_destroy(quire_buffer* buffer) { delete buffer; }

quire_status quire_copy(quire_backend* backend, void* destination, const void* source, size_t bytes,
                        void* stream, quire_error* error) {
  if (bytes == 0) return QUIRE_OK;
  return Call(error, {{"backend", backend}, {"destination", destination}, {"source", source}},
              [&] { return DeviceOf(backend).Copy(destination, source, bytes, {stream}); });
}

quire_status quire_fill(quire_backend* backend, void* destination, uint8_t byte, size_t bytes,
                        void* stream, quire_error* error) {
  if (bytes == 0) return QUIRE_OK;
  return Call(error, {{"backend", backend}, {"destination", destination}},
              [&] { return DeviceOf(backend).Fill(destination, byte, bytes, {stream}); });
}

quire_status quire_synchronize(quire_backend* backend, void* stream, quire_error* error) {
  return Call(error, {{"backend", backend}},
              [&] { return DeviceOf(backend).Synchronize({stream}); });
}

quire_status quire_stream_create(quire_backend* backend, quire_stream** stream,
                                 quire_error* error) {
  return Call(error, {{"backend", backend}, {"stream", stream}},
              [&] { return NewHandle(backend->shared, DeviceOf(backend).CreateStream(), stream); });
}

void* quire_stream_handle(const quire_stream* stream) {
  return stream != nullptr ? stream->stream->get().handle : nullptr;
}

void quire_stream_destroy(quire_stream* stream) { delete stream; }

quire_status quire_event_create(quire_backend* backend, quire_event** event, quire_error* error) {
  return Call(error, {{"backend", backend}, {"event", event}},
              [&] { return NewHandle(backend->shared, DeviceOf(backend).CreateEvent(), event); });
}

quire_status quire_event_record(quire_event* event, void* stream, quire_error* error) {
  return Call(error, {{"event", event}}, [&] { return event->event->Record({stream}); });
}

quire_status quire_event_reached(const quire_event* event, int32_t* reached, quire_error* error) {
  return Call(error, {{"event", event}, {"reached", reached}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const bool answer, event->event->Reached());
    *reached = answer ? 1 : 0;
    return absl::OkStatus();
  });
}

quire_status quire_event_synchronize(const quire_event* event, quire_error* error) {
  return Call(error, {{"event", event}}, [&] { return event->event->Synchronize(); });
}

quire_status quire_event_block(const quire_event* event, void* stream, quire_error* error) {
  return Call(error, {{"event", event}}, [&] { return event->event->Block({stream}); });
}

quire_status quire_event_elapsed(const quire_event* start, const quire_event* end,
                                 double* microseconds, quire_error* error) {
  const auto body = [&]() -> absl::Status {
    if (start->shared != end->shared) {
      return absl::InvalidArgumentError("start and end must be events of the same backend");
    }
    QUIRE_ASSIGN_OR_RETURN(*microseconds, end->event->MicrosecondsSince(*start->event));
    return absl::OkStatus();
  };
  return Call(error, {{"start", start}, {"end", end}, {"microseconds", microseconds}}, body);
}

void quire_event_destroy(quire_event* event) { delete event; }

quire_status quire_graph_capture(quire_backend* backend, quire_work work, void* context,
                                 void* stream, quire_graph** graph, quire_error* error) {
  if (work == nullptr) return quire::capi::ReportNull("work", error);
  return Call(error, {{"backend", backend}, {"graph", graph}}, [&] {
    const auto run = [work, context] { return RunWork(work, context); };
    return NewHandle(backend->shared, DeviceOf(backend).Capture(run, {stream}), graph);
  });
}

quire_status quire_graph_launch(quire_graph* graph, void* stream, quire_error* error) {
  return Call(error, {{"graph", graph}}, [&] { return graph->graph->Launch({stream}); });
}

void quire_graph_destroy(quire_graph* graph) { delete graph; }
