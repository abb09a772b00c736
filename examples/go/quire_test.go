package quire

import (
	"errors"
	"strings"
	"testing"
)

func expectFailure(t *testing.T, err error, status Status, naming string) {
	t.Helper()
	if !errors.Is(err, status) || !strings.Contains(err.Error(), naming) {
		t.Fatalf("got %v; want %v, naming %q", err, status, naming)
	}
}

func TestPlanAttendsFromTheStartPosition(t *testing.T) {
	for _, queries := range []int{1, 3} {
		s := newPagedSequence(t, 70, queries, 2)
		check(t, s.plan.Schedule(s.batch))
		check(t, s.plan.Attend(s.layers[1]))
		s.expectAttentionTo(t, 70)
	}
}

func TestGraphReplaysWithOtherStartPositions(t *testing.T) {
	s := newPagedSequence(t, 70, 1, 2)
	graph, err := s.plan.Capture(s.batch, s.layers)
	check(t, err)
	defer graph.Close()
	for _, position := range []int32{69, 0, 16} {
		check(t, s.batch.StartPositions.Write(0, []int32{position}))
		check(t, graph.Launch())
		s.expectAttentionTo(t, int(position)+1)
	}
}

func TestCacheSharesAPrefixAndRecoversFromRunningOut(t *testing.T) {
	backend := open(t)
	cache, err := backend.NewCache(llama, 1, 3)
	check(t, err)
	defer cache.Close()
	prompt := make([]int32, 35)
	query := normals(len(prompt) * queryElements)
	_, keys := halves(len(prompt) * tokenElements)
	_, values := halves(len(prompt) * tokenElements)
	prefill := func(sequence Sequence, cached int) {
		step, err := cache.BeginStep(Extension{sequence, prompt[cached:]})
		check(t, err)
		output := allocate[float32](t, backend, len(query))
		check(t, step.Attend(0, Tensors{
			Query:  upload(t, backend, query[cached*queryElements:]),
			Keys:   upload(t, backend, keys[cached*tokenElements:]),
			Values: upload(t, backend, values[cached*tokenElements:]),
			Output: output,
		}))
		check(t, step.Commit())
		expectAttention(t, output, query[cached*queryElements:], keys, values)
	}

	first, _, err := cache.Admit(prompt)
	check(t, err)
	prefill(first, 0)
	second, cached, err := cache.Admit(prompt)
	check(t, err)
	if cached != 32 {
		t.Fatalf("%d tokens were cached; want two pages of 16", cached)
	}
	_, err = cache.BeginStep(Extension{second, prompt[cached:]})
	expectFailure(t, err, ErrResourceExhausted, "page")
	check(t, cache.Free(first))

	abandoned, err := cache.BeginStep(Extension{second, prompt[:1]})
	check(t, err)
	check(t, abandoned.Abort())
	prefill(second, cached)
}

func TestErrorsNameWhatIsWrong(t *testing.T) {
	_, err := Open("abacus")
	expectFailure(t, err, ErrNotFound, "abacus")

	s := newPagedSequence(t, 16, 1, 1)
	_, err = s.backend.NewPlan(Shape{Heads: 32, KVHeads: 5, Dim: 128}, 1, 1, 16)
	expectFailure(t, err, ErrInvalidArgument, "kv_heads")

	check(t, s.plan.Schedule(s.batch))
	layer := s.layers[0]
	layer.Output = allocate[float32](t, s.backend, 1)
	expectFailure(t, s.plan.Attend(layer), ErrInvalidArgument, "Output")
	expectFailure(t, layer.Output.Write(1, []float32{0}), ErrInvalidArgument, "buffer of 1")
}
