"""Runs SGLang on a saved model: sglang_generate.py RESULT.json '{"model_path": ..., others}'."""

import json
import sys
from pathlib import Path

import tiny_models

NEW_TOKENS = 6


def main(result_path, settings):
    import sglang

    engine = sglang.Engine(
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
    requests = []
    try:
        for prompts in tiny_models.prompt_rounds():
            for reply in engine.generate(
                input_ids=prompts,
                sampling_params={
                    "temperature": 0,
                    "max_new_tokens": NEW_TOKENS,
                    "ignore_eos": True,
                },
                return_logprob=True,
                token_ids_logprob=list(range(tiny_models.VOCABULARY)),
            ):
                info = reply["meta_info"]
                logprobs = [[x[0] for x in step] for step in info["output_token_ids_logprobs"]]
                tokens, cached = reply["output_ids"], info["cached_tokens"]
                requests.append({"tokens": tokens, "logprobs": logprobs, "cached": cached})
    finally:
        result_path.write_text(json.dumps({"requests": requests}))
        engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
