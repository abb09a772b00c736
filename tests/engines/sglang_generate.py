"""Runs SGLang on a saved model: sglang_generate.py RESULT.json '{"model_path": ..., ...}'."""

import json
import sys
from pathlib import Path

import sglang
import tiny_models
from sglang.srt.managers.scheduler import Scheduler

import quire

SAMPLING = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def write_quire_report(scheduler, path):
    Path(path).write_text(json.dumps({"calls": quire.call_count()}))


# SGLang spawns its scheduler, which imports this script and so gains the method too.
Scheduler.write_quire_report = write_quire_report


def generate(engine):
    for prompts in tiny_models.prompt_rounds():
        for reply in engine.generate(
            input_ids=prompts,
            sampling_params=SAMPLING,
            return_logprob=True,
            token_ids_logprob=list(range(tiny_models.VOCABULARY)),
        ):
            info = reply["meta_info"]
            logprobs = [[x[0] for x in step] for step in info["output_token_ids_logprobs"]]
            yield {
                "tokens": reply["output_ids"],
                "logprobs": logprobs,
                "cached": info["cached_tokens"],
            }


def main(result_path, settings):
    engine = sglang.Engine(
        attention_backend="quire",
        device="cpu",
        host="127.0.0.1",
        skip_tokenizer_init=True,
        context_length=256,
        max_total_tokens=2048,
        max_running_requests=4,
        chunked_prefill_size=64,
        disable_overlap_schedule=True,
        **settings,
    )
    try:
        requests = list(generate(engine))
        report = result_path.with_suffix(".scheduler")
        engine.collective_rpc("write_quire_report", path=str(report))
        result_path.write_text(json.dumps({"requests": requests} | json.loads(report.read_text())))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
