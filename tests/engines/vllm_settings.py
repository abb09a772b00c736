"""The ways in which vLLM can run a model, as settings of a job. By default it is eager."""

V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
COMPILED = {"enforce_eager": False, "max_cudagraph_capture_size": 64}  # vLLM's default mode.
# Warming up every sampling kernel would take a third of these engines' time.
_GRAPHS = COMPILED | {"kernel_config": {"enable_jit_warmup": False}}
FULL = _GRAPHS | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
DECODE = _GRAPHS | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}

# Prompts of many tiles, in chunks that are long enough for MLA to expand its heads.
LONG = {"prompts": "long", "max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 256}
