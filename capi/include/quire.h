// Quire's C interface: attention over a paged KV cache, on a CPU or a GPU.
//
// Errors. A call that can fail returns a quire_status and, unless `error` is null, explains a
// failure there. A refused call has enqueued nothing and leaves its results unwritten.
//
// Structs. Zero a struct, set its struct_size to its sizeof, then set what you need: zero is always
// the default. They grow only at the end, so a program runs with any later library. With an earlier
// one it runs until it sets a field that the library lacks, which gives QUIRE_UNIMPLEMENTED. The
// views without a struct_size never change. In an array of structs, set every struct_size.
//
// Memory. Pointers inside structs refer to memory of the backend's device, strides count elements,
// and the last axis of every tensor is contiguous. On a GPU, tensors and their strides are
// multiples of 16 bytes (8 for an FP8 cache). Everything else, the structs included, is host memory
// that is read before the call returns and not kept.
//
// Streams. `stream` is a cudaStream_t, where null is the default stream. Work is enqueued on it and
// not waited for. The host ignores it and finishes each call before returning.
//
// Handles may be destroyed in any order once the work that uses them has finished, and destroying
// null does nothing. No call depends on the calling thread or on its current device.

#ifndef QUIRE_H_
#define QUIRE_H_

#include "quire_attention.h"
#include "quire_cache.h"
#include "quire_device.h"
#include "quire_model.h"

#endif  // QUIRE_H_
