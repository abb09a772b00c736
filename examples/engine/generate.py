"""Answers prompts with a small Llama model, whose keys and values Quire keeps."""

import argparse
import contextlib

import transformers
from engine import Engine, Request
from llama import Llama

import quire

PROMPTS = [
    "What is the capital of France?",
    "Repeat this sentence: The quick brown fox jumps over the lazy dog.",
    "Count from one to ten in words.",
]


def generate(model, cache, prompts, new_tokens, **options):
    """The tokens that follow each prompt, and the engine's counts."""
    engine = Engine(model, cache, **options)
    requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
    engine.waiting += requests
    while engine.busy:
        engine.step()
    return replies(prompts, requests), engine.counts


def generate_apart(model, prefill_cache, decode_cache, prompts, new_tokens, **options):
    """The same, with each prompt computed in one cache and then streamed to another."""
    decode = Engine(model, decode_cache, **options)
    requests = [Request(list(prompt), len(prompt) + 1) for prompt in prompts]

    def hand_over(request):
        if new_tokens == 1 or request.tokens[-1] in model.stop_tokens:
            return
        stream = prefill_cache.export_sequence(request.sequence)
        sequence, stored = decode_cache.import_sequence(stream)
        decode.counts["imported tokens"] += stored
        # Both requests hold one list of tokens, which the second engine goes on to fill.
        decode.waiting.append(Request(request.tokens, stored + new_tokens, sequence, stored))

    prefill = Engine(model, prefill_cache, hand_over, **options)
    prefill.waiting += requests
    while prefill.busy or decode.busy:
        if not decode.waiting:  # A sequence that waits there holds pages, so let only one.
            prefill.step()
        decode.step()
    return replies(prompts, requests), prefill.counts + decode.counts


def replies(prompts, requests):
    return [
        request.tokens[len(prompt) :] for prompt, request in zip(prompts, requests, strict=True)
    ]


def local_cache(model, pages):
    shape = quire.Model.from_config(model.config, dtype=model.dtype)
    return quire.PagedKvCache(shape, num_pages=pages, device=model.device)


@contextlib.contextmanager
def remote_cache(address):
    from quire.client import Client  # Only this needs gRPC.

    with Client(address) as client, client.session() as session:
        yield session


def chat_tokens(tokenizer, text):
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="cpu, in fp32, or cuda, in bf16")
    parser.add_argument("--new-tokens", type=int, default=48, help="the most in a reply")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--pages", type=int, default=256, help="of a cache in this process")
    place.add_argument("--server", metavar="ADDRESS", help="keep the cache in this `quire serve`")
    parser.add_argument("--prefill-server", metavar="ADDRESS", help="compute prompts in this one")
    flags = parser.parse_args(arguments)
    if flags.new_tokens < 1:
        parser.error(f"--new-tokens is {flags.new_tokens}; ask for at least 1")
    return flags


def main(arguments=None):
    flags = parse(arguments)
    model = Llama(flags.model, flags.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    prompts = [chat_tokens(tokenizer, text) for text in flags.prompts]
    with contextlib.ExitStack() as stack:
        if flags.server:
            cache = stack.enter_context(remote_cache(flags.server))
        else:
            cache = local_cache(model, flags.pages)
        if flags.prefill_server:
            other = stack.enter_context(remote_cache(flags.prefill_server))
            answers, counts = generate_apart(model, other, cache, prompts, flags.new_tokens)
        else:
            answers, counts = generate(model, cache, prompts, flags.new_tokens)
    for text, answer in zip(flags.prompts, answers, strict=True):
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
