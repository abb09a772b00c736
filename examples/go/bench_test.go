package quire

import (
	"fmt"
	"testing"
	"time"
)

// Layers are added until the pages reach this size, so that no hardware cache holds them.
const poolBytes = 256 << 20

// BenchmarkDecode times one layer of one token's attention: fp32 Q over fp16 KV, 32/8 heads of 128,
// and pages of 16 found through pointers. Each result is checked against float64 afterwards.
//
//	wait   a call, and then a wait for it: what a caller who needs the result at once sees
//	queue  calls enqueued one after another, with one wait at the end
//	graph  a captured step over all the layers, its scheduling included
func BenchmarkDecode(b *testing.B) {
	for _, keys := range []int{256, 1024, 2048, 4096} {
		b.Run(fmt.Sprintf("keys=%d", keys), func(b *testing.B) { benchmarkLength(b, keys) })
	}
}

func benchmarkLength(b *testing.B, keys int) {
	layerBytes := keys * tokenElements * 2 * 2
	s := newPagedSequence(b, keys, 1, poolBytes/layerBytes)
	check(b, s.plan.Schedule(s.batch))
	check(b, s.plan.Attend(s.layers[0]))
	graph, err := s.plan.Capture(s.batch, s.layers)
	check(b, err)
	defer graph.Close()

	run := func(name string, call func(layer int) error) {
		b.Run(name, func(b *testing.B) {
			check(b, s.layers[0].Output.Write(0, make([]float32, queryElements)))
			b.ResetTimer()
			// A graph runs every layer or none, so all three make whole passes.
			calls := (b.N + len(s.layers) - 1) / len(s.layers) * len(s.layers)
			began := time.Now()
			for i := 0; i < calls; i++ {
				if err := call(i % len(s.layers)); err != nil {
					b.Fatal(err)
				}
			}
			check(b, s.backend.Synchronize())
			each := float64(time.Since(began).Nanoseconds()) / float64(calls)
			b.StopTimer()
			b.ReportMetric(each, "ns/op")
			b.ReportMetric(float64(layerBytes)/each, "GB/s")
			s.expectAttentionTo(b, keys)
		})
	}
	run("wait", func(layer int) error {
		if err := s.plan.Attend(s.layers[layer]); err != nil {
			return err
		}
		return s.backend.Synchronize()
	})
	run("queue", func(layer int) error { return s.plan.Attend(s.layers[layer]) })
	run("graph", func(layer int) error {
		if layer > 0 {
			return nil
		}
		return graph.Launch()
	})
}
