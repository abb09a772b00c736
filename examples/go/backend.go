// Package quire binds the parts of quire.h that a Go inference engine needs: device memory, attention
// over the engine's own pages (Plan), and attention over pages that Quire manages (Cache).
//
// Queries and outputs are float32, and the cache is fp16. Close every handle; none has a finalizer.
package quire

/*
#cgo pkg-config: quire
#include <stdlib.h>
#include <quire.h>

// Go memory may be used only while a call lasts, so the copy must finish within one.
static quire_status copy_and_wait(quire_backend* backend, void* to, const void* from, size_t bytes,
                                  void* stream, quire_error* error) {
  const quire_status status = quire_copy(backend, to, from, bytes, stream, error);
  return status == QUIRE_OK ? quire_synchronize(backend, stream, error) : status;
}
*/
import "C"

import (
	"fmt"
	"sync"
	"unsafe"
)

// Status is the kind of a failure. Test for one with errors.Is.
type Status int32

// The failures that a caller can act on. quire.h lists the rest.
const (
	ErrInvalidArgument   Status = C.QUIRE_INVALID_ARGUMENT
	ErrNotFound          Status = C.QUIRE_NOT_FOUND
	ErrResourceExhausted Status = C.QUIRE_RESOURCE_EXHAUSTED
	ErrUnimplemented     Status = C.QUIRE_UNIMPLEMENTED
	ErrUnavailable       Status = C.QUIRE_UNAVAILABLE
)

func (s Status) Error() string { return fmt.Sprintf("quire status %d", int32(s)) }

// What is passed to C escapes to the heap, and a message is a kilobyte.
var messages = sync.Pool{New: func() any { return new(C.quire_error) }}

func call(function func(*C.quire_error) C.quire_status) error {
	e := messages.Get().(*C.quire_error)
	defer messages.Put(e)
	if status := function(e); status != C.QUIRE_OK {
		return fmt.Errorf("%s (%w)", C.GoString(&e.message[0]), Status(status))
	}
	return nil
}

// Backend is a device and one stream on it, in whose order all work runs. It is safe for concurrent
// use, and no call depends on the thread that a goroutine happens to run on.
type Backend struct {
	Name, Device string

	handle      *C.quire_backend
	ownedStream *C.quire_stream
	stream      unsafe.Pointer
}

// Open starts "cuda", "cpu", "reference", or "auto": "cuda" where a GPU answers, otherwise "cpu".
func Open(name string) (*Backend, error) {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	b := new(Backend)
	info := C.quire_backend_info{struct_size: C.sizeof_quire_backend_info}
	err := call(func(e *C.quire_error) C.quire_status {
		status := C.quire_backend_create(cName, nil, &b.handle, e)
		if status == C.QUIRE_OK {
			status = C.quire_backend_get_info(b.handle, &info, e)
		}
		if status == C.QUIRE_OK {
			status = C.quire_stream_create(b.handle, &b.ownedStream, e)
		}
		return status
	})
	if err != nil {
		b.Close()
		return nil, err
	}
	b.Name, b.Device = C.GoString(info.name), C.GoString(info.device_name)
	b.stream = C.quire_stream_handle(b.ownedStream)
	return b, nil
}

// Close releases the backend. Its work must have finished.
func (b *Backend) Close() {
	C.quire_stream_destroy(b.ownedStream)
	C.quire_backend_destroy(b.handle)
	*b = Backend{}
}

// Synchronize waits for all work so far.
func (b *Backend) Synchronize() error {
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_synchronize(b.handle, b.stream, e)
	})
}

// Element is a type that device memory holds: float32, fp16 bits, an index or a device address.
type Element interface {
	float32 | uint16 | int32 | uintptr
}

// Buffer is an array in device memory.
type Buffer[T Element] struct {
	backend *Backend
	handle  *C.quire_buffer
	data    unsafe.Pointer
	length  int
}

func bytesOf[T Element](count int) C.size_t {
	var element T
	return C.size_t(count) * C.size_t(unsafe.Sizeof(element))
}

// Allocate returns uninitialised device memory.
func Allocate[T Element](b *Backend, length int) (*Buffer[T], error) {
	var handle *C.quire_buffer
	err := call(func(e *C.quire_error) C.quire_status {
		return C.quire_buffer_create(b.handle, bytesOf[T](length), &handle, e)
	})
	if err != nil {
		return nil, err
	}
	return &Buffer[T]{b, handle, C.quire_buffer_data(handle), length}, nil
}

// Close releases the memory. Work that uses it must have finished.
func (b *Buffer[T]) Close() {
	C.quire_buffer_destroy(b.handle)
	*b = Buffer[T]{}
}

// Address is the device address of an element, for a table of page pointers.
func (b *Buffer[T]) Address(index int) uintptr {
	return uintptr(b.data) + uintptr(bytesOf[T](index))
}

// Write stores values from element first on, after all work so far, and waits.
func (b *Buffer[T]) Write(first int, values []T) error {
	if first < 0 || first > b.length-len(values) {
		return fmt.Errorf("%d values from element %d do not fit in a buffer of %d (%w)",
			len(values), first, b.length, ErrInvalidArgument)
	}
	to := unsafe.Add(b.data, bytesOf[T](first))
	return b.backend.copy(to, unsafe.Pointer(start(values)), bytesOf[T](len(values)))
}

// Read waits for all work so far and returns the contents.
func (b *Buffer[T]) Read() ([]T, error) {
	values := make([]T, b.length)
	return values, b.backend.copy(unsafe.Pointer(start(values)), b.data, bytesOf[T](b.length))
}

// atLeast returns the memory if it holds so many elements. C sees only the pointer, and cannot tell.
func (b *Buffer[T]) atLeast(name string, length int, err *error) unsafe.Pointer {
	if b == nil {
		return nil
	}
	if b.length < length {
		*err = fmt.Errorf("%s has %d elements but needs %d (%w)", name, b.length, length,
			ErrInvalidArgument)
	}
	return b.data
}

func (b *Backend) copy(to, from unsafe.Pointer, bytes C.size_t) error {
	return call(func(e *C.quire_error) C.quire_status {
		return C.copy_and_wait(b.handle, to, from, bytes, b.stream, e)
	})
}

func start[T any](values []T) *T {
	if len(values) == 0 {
		return nil
	}
	return &values[0]
}
