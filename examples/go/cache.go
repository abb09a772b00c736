package quire

// #include <quire.h>
import "C"

// Cache owns the pages of every layer and shares prefixes between sequences. It is safe for
// concurrent use, and a call that fails changes nothing.
type Cache struct {
	backend *Backend
	shape   Shape
	handle  *C.quire_cache
}

// Sequence names a sequence of one cache.
type Sequence uint64

// NewCache allocates so many pages for each layer. Equal token ids must mean equal keys.
func (b *Backend) NewCache(shape Shape, layers, pages int) (*Cache, error) {
	config := shape.config(C.QUIRE_TABLE)
	options := C.quire_cache_options{
		struct_size:    C.sizeof_quire_cache_options,
		num_layers:     C.int32_t(layers),
		share_prefixes: 1,
	}
	numPages := C.int32_t(pages)
	var handle *C.quire_cache
	err := call(func(e *C.quire_error) C.quire_status {
		return C.quire_cache_create(b.handle, &options, &config, &numPages, nil, &handle, e)
	})
	if err != nil {
		return nil, err
	}
	return &Cache{b, shape, handle}, nil
}

// Close waits for the cache's work and releases it. Call it before closing the backend.
func (c *Cache) Close() {
	C.quire_cache_destroy(c.handle)
	c.handle = nil
}

// Admit starts a sequence that holds the prompt's cached prefix, and returns that prefix's length.
func (c *Cache) Admit(prompt []int32) (Sequence, int, error) {
	var sequence C.quire_sequence
	var cached C.int32_t
	err := call(func(e *C.quire_error) C.quire_status {
		tokens := (*C.int32_t)(start(prompt))
		return C.quire_cache_admit(c.handle, tokens, C.size_t(len(prompt)), nil, &sequence, &cached, e)
	})
	return Sequence(sequence), int(cached), err
}

// Free ends a sequence. Its full pages stay findable until their room is needed.
func (c *Cache) Free(sequence Sequence) error {
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_cache_free(c.handle, C.quire_sequence(sequence), e)
	})
}

// Extension is what one sequence gains in a step.
type Extension struct {
	Sequence Sequence
	Tokens   []int32
}

// Step is a batch whose pages are reserved. Attend on every layer and Commit, or Abort.
type Step struct {
	cache  *Cache
	handle C.quire_step
	tokens int
}

// BeginStep reserves pages for the whole batch, or returns ErrResourceExhausted and takes none.
func (c *Cache) BeginStep(batch ...Extension) (Step, error) {
	var sequences []C.quire_sequence
	var counts []C.int32_t
	var tokens []int32
	for _, extension := range batch {
		sequences = append(sequences, C.quire_sequence(extension.Sequence))
		counts = append(counts, C.int32_t(len(extension.Tokens)))
		tokens = append(tokens, extension.Tokens...)
	}
	var handle C.quire_step
	err := call(func(e *C.quire_error) C.quire_status {
		return C.quire_cache_begin_step(c.handle, start(sequences), start(counts), C.size_t(len(batch)),
			(*C.int32_t)(start(tokens)), c.backend.stream, &handle, e)
	})
	return Step{c, handle, len(tokens)}, err
}

// Attend stores one layer's new keys and values, and attends. It does not wait.
func (s Step) Attend(layer int, tensors Tensors) error {
	c := s.cache
	args, err := c.shape.attendArgs(tensors, s.tokens)
	if err != nil {
		return err
	}
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_cache_attend(c.handle, s.handle, C.int32_t(layer), &args, nil, c.backend.stream, e)
	})
}

// Commit keeps the step's tokens.
func (s Step) Commit() error {
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_cache_commit(s.cache.handle, s.handle, nil, 0, e)
	})
}

// Abort leaves the step's sequences as they were before it.
func (s Step) Abort() error {
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_cache_abort(s.cache.handle, s.handle, e)
	})
}
