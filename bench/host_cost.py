"""Measures the host time of Quire's Python calls, and prints a table for bench/results/."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch

import quire
from quire.compat.flash_attn import flash_attn_with_kvcache

CALLS = 100  # Too few to fill a GPU's launch queue, which would make the host wait.
ROUNDS = 200


def microseconds(call: Callable[[], object], device: str) -> float:
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((time.perf_counter() - start) / CALLS * 1e6)
        if device == "cuda":
            torch.cuda.synchronize()
    return round(statistics.median(rounds), 2)


def calls(device: str) -> dict[str, Callable[[], object]]:
    # The CPU computes inside the call, so it gets as little arithmetic as can be.
    batch, heads, kv_heads, dim, keys = (
        (8, 32, 8, 128, 512) if device == "cuda" else (1, 1, 1, 8, 1)
    )
    pages = -(-keys // 16)
    q = torch.randn(batch, 1, heads, dim, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, batch * pages, 16, kv_heads, dim, dtype=q.dtype, device=device)
    new, out = q[:, 0, :kv_heads], torch.empty_like(q)
    table = torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
    lens = torch.full((batch,), keys, dtype=torch.int32, device=device)
    slots = table[:, 0] * 16
    plan = quire.Plan(
        quire.Config(query_heads=heads, kv_heads=kv_heads, key_dim=dim, dtype=q.dtype, causal=True),
        quire.Limits(max_sequences=batch, max_tokens=batch, max_query_len=1, max_kv_len=keys),
        device,
    )
    empty_launch = {"For scale: an empty kernel": lambda: torch.cuda._sleep(0)}
    return {
        "Plan.schedule": lambda: plan.schedule(page_table=table, kv_lens=lens),
        "Plan.attend with out": lambda: plan.attend(q, k, v, out=out),
        "Plan.attend, allocating": lambda: plan.attend(q, k, v),
        "write_kv": lambda: quire.write_kv(new, new, k, v, slots),
        "attention": lambda: quire.attention(q, k, v, page_table=table, kv_lens=lens, causal=True),
        "flash_attn_with_kvcache": lambda: flash_attn_with_kvcache(
            q, k, v, cache_seqlens=lens, block_table=table
        ),
        "For scale: torch.add with out": lambda: torch.add(q, q, out=out),
        **(empty_launch if device == "cuda" else {}),
    }


def processor() -> str:
    with open("/proc/cpuinfo") as lines:
        names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else "CPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    torch.set_num_threads(1)
    with torch.inference_mode():
        rows = [[name, microseconds(call, device)] for name, call in calls(device).items()]
    on_gpu = device == "cuda"
    work = (
        "A call enqueues a decode of 8 sequences of 512 keys. The GPU is awaited between rounds."
        if on_gpu
        else "A call also computes its attention, which is one head of 8 values over one key."
    )
    table = {
        "schema": "quire.table/1",
        "title": f"Host time of a Python call on {'a GPU' if on_gpu else 'the CPU'}",
        "device": f"{torch.cuda.get_device_name()} with {processor()}" if on_gpu else processor(),
        "command": f"PYTHONPATH=build/python python bench/host_cost.py {device}",
        "method": f"Median of {ROUNDS} rounds of {CALLS} calls, torch {torch.__version__}. {work}",
        "columns": ["Call", "us"],
        "rows": rows,
    }
    print(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
