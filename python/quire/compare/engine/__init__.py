"""`python -m quire.compare vllm`: the same loads through vLLM, on Quire and on its own backends."""
