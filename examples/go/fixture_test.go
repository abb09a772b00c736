package quire

import (
	"flag"
	"math"
	"math/rand"
	"os"
	"testing"
)

var backendName = flag.String("backend", defaultBackend(), "the backend to test and time")

// With QUIRE_REQUIRE_GPU=1 a missing GPU is a failure.
func defaultBackend() string {
	if os.Getenv("QUIRE_REQUIRE_GPU") == "1" {
		return "cuda"
	}
	return "auto"
}

var llama = Shape{Heads: 32, KVHeads: 8, Dim: 128, PageSize: 16}

const (
	queryElements = 32 * 128
	tokenElements = 8 * 128
	pageElements  = 16 * tokenElements
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t testing.TB) *Backend {
	backend, err := Open(*backendName)
	check(t, err)
	t.Cleanup(backend.Close)
	return backend
}

func allocate[T Element](t testing.TB, backend *Backend, length int) *Buffer[T] {
	buffer, err := Allocate[T](backend, length)
	check(t, err)
	t.Cleanup(buffer.Close)
	return buffer
}

func upload[T Element](t testing.TB, backend *Backend, values []T) *Buffer[T] {
	buffer := allocate[T](t, backend, len(values))
	check(t, buffer.Write(0, values))
	return buffer
}

// halves returns random numbers, between 1/4 and 4 in size, as fp16 bits and exactly as float32.
func halves(count int) (bits []uint16, values []float32) {
	bits, values = make([]uint16, count), make([]float32, count)
	for i := range bits {
		sign, magnitude := rand.Uint32()&1, 0x3400+rand.Uint32()&0xFFF
		bits[i] = uint16(sign<<15 | magnitude)
		values[i] = math.Float32frombits(sign<<31 | (magnitude+(127-15)<<10)<<13)
	}
	return bits, values
}

func normals(count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(rand.NormFloat64())
	}
	return values
}

// expectAttention checks output against float64, for queries that are the last of the tokens.
func expectAttention(t testing.TB, output *Buffer[float32], query, keys, values []float32) {
	t.Helper()
	actual, err := output.Read()
	check(t, err)
	dim := llama.Dim
	startPosition := len(keys)/tokenElements - len(query)/queryElements
	for row := 0; row < len(query)/dim; row++ {
		kvHead := row % llama.Heads / (llama.Heads / llama.KVHeads)
		total, weighted := 0.0, make([]float64, dim)
		for key := 0; key <= startPosition+row/llama.Heads; key++ {
			first, score := key*tokenElements+kvHead*dim, 0.0
			for d := range weighted {
				score += float64(query[row*dim+d]) * float64(keys[first+d])
			}
			weight := math.Exp(score / math.Sqrt(float64(dim)))
			total += weight
			for d := range weighted {
				weighted[d] += weight * float64(values[first+d])
			}
		}
		for d, sum := range weighted {
			if got := float64(actual[row*dim+d]); !(math.Abs(got-sum/total) < 1e-4) {
				t.Fatalf("row %d, element %d is %g; want %g", row, d, got, sum/total)
			}
		}
	}
}

// pagedSequence is one sequence in shuffled pages of its own, with a copy for each layer.
type pagedSequence struct {
	backend             *Backend
	plan                *Plan
	batch               Batch
	layers              []Layer
	query, keys, values []float32
}

// newPagedSequence has room for exactly `length` keys, of which the last `queries` are the step's.
func newPagedSequence(t testing.TB, length, queries, layers int) *pagedSequence {
	backend := open(t)
	s := &pagedSequence{backend: backend, query: normals(queries * queryElements)}
	width := (length + llama.PageSize - 1) / llama.PageSize
	contents, exact := halves(2 * width * pageElements)
	s.keys = exact[:length*tokenElements]
	s.values = exact[width*pageElements:][:length*tokenElements]

	pool := allocate[uint16](t, backend, layers*len(contents))
	shuffled, table := make([]uint16, len(contents)), make([]uintptr, 2*width)
	for page, place := range rand.Perm(2 * width) {
		copy(shuffled[place*pageElements:], contents[page*pageElements:][:pageElements])
		table[page] = pool.Address(place * pageElements)
	}
	tensors := Tensors{Query: upload(t, backend, s.query), Output: allocate[float32](t, backend, len(s.query))}
	for layer := 0; layer < layers; layer++ {
		first := layer * len(shuffled)
		check(t, pool.Write(first, shuffled))
		s.layers = append(s.layers, Layer{tensors, int(pool.Address(first) - pool.Address(0))})
	}
	s.batch = Batch{
		Sequences:      1,
		TokensEach:     queries,
		StartPositions: upload(t, backend, []int32{int32(length - queries)}),
		KeyPages:       upload(t, backend, table[:width]),
		ValuePages:     upload(t, backend, table[width:]),
		Width:          width,
	}
	plan, err := backend.NewPlan(llama, 1, queries, length)
	check(t, err)
	t.Cleanup(plan.Close)
	s.plan = plan
	return s
}

func (s *pagedSequence) expectAttentionTo(t testing.TB, length int) {
	t.Helper()
	expectAttention(t, s.layers[0].Output, s.query, s.keys[:length*tokenElements], s.values)
}
