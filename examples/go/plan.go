package quire

/*
#include <stdlib.h>
#include <quire.h>

// A step that a graph can record without calling back into Go.
typedef struct { quire_attend_args args; quire_kv kv; } layer_call;
typedef struct {
  quire_plan* plan;
  void* stream;
  quire_batch batch;
  int count;
  layer_call* layers;
} recorded_step;

static quire_status run_step(void* context, quire_error* error) {
  const recorded_step* s = context;
  quire_status status = quire_plan_schedule(s->plan, &s->batch, s->stream, error);
  for (int i = 0; i < s->count && status == QUIRE_OK; ++i) {
    status = quire_plan_attend(s->plan, &s->layers[i].args, &s->layers[i].kv, s->stream, error);
  }
  return status;
}

static quire_status capture(quire_backend* backend, recorded_step* step, quire_graph** graph,
                            quire_error* error) {
  return quire_graph_capture(backend, run_step, step, step->stream, graph, error);
}
*/
import "C"

import "unsafe"

// Batch is one step of sequences that each add the same number of tokens.
type Batch struct {
	Sequences, TokensEach int
	// [Sequences]: the position of each sequence's first query, which is how many keys precede it.
	StartPositions *Buffer[int32]
	// [Sequences, Width]: the device address of each page, an fp16 [PageSize, KVHeads, Dim].
	KeyPages, ValuePages *Buffer[uintptr]
	Width                int
}

// Layer is one layer's call. PageOffset, in bytes, is added to every page's address, so that one
// table serves all layers.
type Layer struct {
	Tensors
	PageOffset int
}

// Plan attends over pages that the caller owns. It serves one goroutine at a time.
type Plan struct {
	backend   *Backend
	shape     Shape
	handle    *C.quire_plan
	workspace *C.quire_buffer
	tokens    int // Of the batch last scheduled.
}

// NewPlan prepares for batches of at most so many sequences, query tokens in all, and keys each.
func (b *Backend) NewPlan(shape Shape, maxSequences, maxTokens, maxKeys int) (*Plan, error) {
	config := shape.config(C.QUIRE_POINTERS)
	limits := C.quire_limits{
		struct_size:   C.sizeof_quire_limits,
		max_sequences: C.int32_t(maxSequences),
		max_tokens:    C.int32_t(maxTokens),
		max_query_len: C.int32_t(maxTokens),
		max_kv_len:    C.int32_t(maxKeys),
	}
	p := &Plan{backend: b, shape: shape}
	err := call(func(e *C.quire_error) C.quire_status {
		var bytes C.size_t
		status := C.quire_workspace_bytes(b.handle, &config, &limits, &bytes, e)
		if status == C.QUIRE_OK {
			status = C.quire_buffer_create(b.handle, bytes, &p.workspace, e)
		}
		if status == C.QUIRE_OK {
			memory := C.quire_buffer_data(p.workspace)
			status = C.quire_plan_create(b.handle, &config, &limits, memory, bytes, b.stream, &p.handle, e)
		}
		return status
	})
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Close releases the plan. Its work must have finished, and its graphs must not run again.
func (p *Plan) Close() {
	C.quire_plan_destroy(p.handle)
	C.quire_buffer_destroy(p.workspace)
	p.handle, p.workspace = nil, nil
}

func (b Batch) toC() (batch C.quire_batch, err error) {
	entries := b.Sequences * b.Width
	batch = C.quire_batch{
		struct_size:   C.sizeof_quire_batch,
		num_sequences: C.int32_t(b.Sequences),
		num_tokens:    C.int32_t(b.Sequences * b.TokensEach),
		kv_lens:       C.quire_indices{data: b.StartPositions.atLeast("StartPositions", b.Sequences, &err)},
		kv_len_offset: C.int32_t(b.TokensEach),
		key_pages:     (*unsafe.Pointer)(b.KeyPages.atLeast("KeyPages", entries, &err)),
		value_pages:   (*unsafe.Pointer)(b.ValuePages.atLeast("ValuePages", entries, &err)),
		row_stride:    C.int64_t(b.Width),
		width:         C.int32_t(b.Width),
	}
	return batch, err
}

func (l Layer) toC(s Shape, tokens int) (C.layer_call, error) {
	page := C.quire_pages{token_stride: C.int64_t(s.KVHeads * s.Dim), head_stride: C.int64_t(s.Dim)}
	kv := C.quire_kv{struct_size: C.sizeof_quire_kv, keys: page, values: page}
	kv.pointer_offset = C.int64_t(l.PageOffset)
	args, err := s.attendArgs(l.Tensors, tokens)
	return C.layer_call{args: args, kv: kv}, err
}

// Schedule divides a step's work. Call it once a step. It does not wait.
func (p *Plan) Schedule(batch Batch) error {
	cBatch, err := batch.toC()
	if err != nil {
		return err
	}
	err = call(func(e *C.quire_error) C.quire_status {
		return C.quire_plan_schedule(p.handle, &cBatch, p.backend.stream, e)
	})
	if err == nil {
		p.tokens = int(cBatch.num_tokens)
	}
	return err
}

// Attend runs one layer of the step last scheduled. It does not wait.
func (p *Plan) Attend(layer Layer) error {
	c, err := layer.toC(p.shape, p.tokens)
	if err != nil {
		return err
	}
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_plan_attend(p.handle, &c.args, &c.kv, p.backend.stream, e)
	})
}

// Graph is a recorded step. Write new start positions, pages and tensors in place, and launch it.
type Graph struct {
	handle *C.quire_graph
	step   *C.recorded_step // In C's memory, because the graph keeps it.
}

// Capture records Schedule, and then Attend on each layer, without running them.
func (p *Plan) Capture(batch Batch, layers []Layer) (*Graph, error) {
	g := &Graph{step: (*C.recorded_step)(C.calloc(1, C.sizeof_recorded_step))}
	step := g.step
	step.plan, step.stream, step.count = p.handle, p.backend.stream, C.int(len(layers))
	step.layers = (*C.layer_call)(C.calloc(C.size_t(len(layers)), C.sizeof_layer_call))
	calls := unsafe.Slice(step.layers, len(layers))
	var err error
	step.batch, err = batch.toC()
	for i := 0; i < len(layers) && err == nil; i++ {
		calls[i], err = layers[i].toC(p.shape, int(step.batch.num_tokens))
	}
	if err == nil {
		err = call(func(e *C.quire_error) C.quire_status {
			return C.capture(p.backend.handle, step, &g.handle, e)
		})
	}
	if err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// Launch runs the step. It does not wait.
func (g *Graph) Launch() error {
	return call(func(e *C.quire_error) C.quire_status {
		return C.quire_graph_launch(g.handle, g.step.stream, e)
	})
}

// Close releases the graph. Its work must have finished.
func (g *Graph) Close() {
	C.quire_graph_destroy(g.handle)
	if g.step != nil {
		C.free(unsafe.Pointer(g.step.layers))
		C.free(unsafe.Pointer(g.step))
	}
	*g = Graph{}
}
