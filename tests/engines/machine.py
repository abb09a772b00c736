"""Where vLLM runs: on the GPUs, if there are any and its build for them is installed."""

import importlib.metadata

import torch

GPUS = torch.cuda.device_count() if any(importlib.metadata.distributions(name="vllm")) else 0
DTYPE = "bfloat16" if GPUS else "float32"
