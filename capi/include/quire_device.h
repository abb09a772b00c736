// Part of quire.h: the backend's device, for callers without a tensor library. Thread-safe.

#ifndef QUIRE_DEVICE_H_
#define QUIRE_DEVICE_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C.
#include <stddef.h>
#include <stdint.h>

#include "quire_attention.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct quire_buffer quire_buffer;
typedef struct quire_stream quire_stream;
typedef struct quire_event quire_event;
typedef struct quire_graph quire_graph;

// Uninitialised device memory aligned to 256 bytes, or host memory that is copied without blocking.
quire_status quire_buffer_create(quire_backend* backend, size_t bytes, quire_buffer** buffer,
                                 quire_error* error);
quire_status quire_buffer_create_pinned(quire_backend* backend, size_t bytes, quire_buffer** buffer,
                                        quire_error* error);
void* quire_buffer_data(const quire_buffer* buffer);
void quire_buffer_destroy(quire_buffer* buffer);

// Between any two of host and device memory, in stream order: unlike other host memory, both ends
// must stay valid until the stream has passed the copy.
quire_status quire_copy(quire_backend* backend, void* destination, const void* source, size_t bytes,
                        void* stream, quire_error* error);
quire_status quire_fill(quire_backend* backend, void* destination, uint8_t byte, size_t bytes,
                        void* stream, quire_error* error);
quire_status quire_synchronize(quire_backend* backend, void* stream, quire_error* error);

// A stream that does not synchronise with the default one. Its handle is what other calls take.
quire_status quire_stream_create(quire_backend* backend, quire_stream** stream, quire_error* error);
void* quire_stream_handle(const quire_stream* stream);
void quire_stream_destroy(quire_stream* stream);

// A point in a stream. One never recorded counts as reached.
quire_status quire_event_create(quire_backend* backend, quire_event** event, quire_error* error);
quire_status quire_event_record(quire_event* event, void* stream, quire_error* error);
quire_status quire_event_reached(const quire_event* event, int32_t* reached, quire_error* error);
quire_status quire_event_synchronize(const quire_event* event, quire_error* error);
// Makes later work on `stream` wait for the event, without blocking the caller.
quire_status quire_event_block(const quire_event* event, void* stream, quire_error* error);
// Both events have been reached.
quire_status quire_event_elapsed(const quire_event* start, const quire_event* end,
                                 double* microseconds, quire_error* error);
void quire_event_destroy(quire_event* event);

// Records, without running it, what `work` enqueues on `stream`, which is not the default one. The
// host has no graphs and calls `work` at each launch, so `context` must outlive the graph.
quire_status quire_graph_capture(quire_backend* backend, quire_work work, void* context,
                                 void* stream, quire_graph** graph, quire_error* error);
quire_status quire_graph_launch(quire_graph* graph, void* stream, quire_error* error);
void quire_graph_destroy(quire_graph* graph);

#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // QUIRE_DEVICE_H_
