package quire

// #include <quire.h>
import "C"

// Shape describes a model's causal attention.
type Shape struct {
	Heads, KVHeads, Dim int
	PageSize            int // Tokens.
}

// Tensors are one layer's [tokens, heads, dim] arrays. Keys and Values are those of the queries' own
// tokens, and are stored before attending. A Plan also takes nil for both.
type Tensors struct {
	Query, Keys, Values, Output *Buffer[float32]
}

func (s Shape) config(form C.quire_table_form) C.quire_config {
	return C.quire_config{
		struct_size: C.sizeof_quire_config,
		query_heads: C.int32_t(s.Heads),
		kv_heads:    C.int32_t(s.KVHeads),
		key_dim:     C.int32_t(s.Dim),
		query_type:  C.QUIRE_FLOAT32,
		kv_type:     C.QUIRE_FLOAT16,
		table_form:  form,
		page_size:   C.int32_t(s.PageSize),
		causal:      1,
	}
}

func (s Shape) attendArgs(t Tensors, tokens int) (args C.quire_attend_args, err error) {
	rows := func(name string, buffer *Buffer[float32], heads int) C.quire_rows {
		return C.quire_rows{
			data:         buffer.atLeast(name, tokens*heads*s.Dim, &err),
			token_stride: C.int64_t(heads * s.Dim),
			head_stride:  C.int64_t(s.Dim),
		}
	}
	args.struct_size = C.sizeof_quire_attend_args
	args.query = rows("Query", t.Query, s.Heads)
	args.output = rows("Output", t.Output, s.Heads)
	args.new_keys = rows("Keys", t.Keys, s.KVHeads)
	args.new_values = rows("Values", t.Values, s.KVHeads)
	return args, err
}
