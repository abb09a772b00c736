"""Runs SGLang on a saved model, as engines.py calls it. Other settings go to sglang.Engine."""

import json
import sys
from pathlib import Path

import prompts
import sglang
import tiny_models
import torch
from machine import GPUS
from sglang.srt.managers.scheduler import Scheduler

import quire

SETTINGS = {
    "attention_backend": "quire",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "device": "cuda" if GPUS else "cpu",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "context_length": 2048,
    "max_total_tokens": 8192,
    "max_running_requests": 8 if GPUS else 4,
    "chunked_prefill_size": 256 if GPUS else 64,
    "disable_overlap_schedule": not GPUS,
    "sleep_on_idle": True,
    "log_level": "info",
}
_REPORT = {"replays": 0}


def write_quire_report(scheduler, path):
    Path(path).write_text(json.dumps(_REPORT | {"calls": quire.call_count()}))


def counted_replay(graph, replay=torch.cuda.CUDAGraph.replay):
    _REPORT["replays"] += 1
    replay(graph)


# SGLang spawns its scheduler, which imports this script and so gains these methods too.
Scheduler.write_quire_report = write_quire_report
torch.cuda.CUDAGraph.replay = counted_replay


def _requests(engine, kind):
    for batch in prompts.rounds(kind):
        lengths = [2 * prompts.new_tokens(kind, index) for index in range(len(batch))]
        replies = engine.generate(
            input_ids=batch,
            sampling_params=[
                {"temperature": 0, "ignore_eos": True, "max_new_tokens": x} for x in lengths
            ],
            return_logprob=True,
            token_ids_logprob=list(range(tiny_models.VOCABULARY)),
        )
        for prompt, reply in zip(batch, replies, strict=True):
            info = reply["meta_info"]
            yield {
                "prompt": prompt,
                "tokens": reply["output_ids"],
                "logprobs": [[x[0] for x in step] for step in info["output_token_ids_logprobs"]],
                "cached": info["cached_tokens"],
                "verify_steps": info.get("spec_verify_ct"),
            }


def generate(path, model, draft=None, **settings):
    paths = {"model_path": model, "speculative_draft_model_path": draft}
    engine = sglang.Engine(**SETTINGS | paths | settings)
    try:
        requests = list(_requests(engine, "long" if GPUS else "short"))
        report = path.with_suffix(".scheduler")
        engine.collective_rpc("write_quire_report", path=str(report))
        path.write_text(json.dumps({"requests": requests} | json.loads(report.read_text())))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    for name, job in json.loads(sys.argv[2]).items():
        generate(Path(sys.argv[1], f"{name}.json"), **job)
