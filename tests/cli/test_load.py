"""`quire load`, run as a user runs it, against servers that it or the test starts."""

import json
import os
import pathlib
import pty
import re
import shlex
import signal
import subprocess

import pytest
from serving import PROGRAM, ROOT, serve

SMALL = ["--limit", 8, "--input-tokens", "60,200", "--output-tokens", "2,24"]
TINY_PAGE_BYTES = 16 << 10  # Of two layers.


def command(*arguments):
    return [PROGRAM, "load", *map(str, arguments)]


def load(*arguments):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=300, check=False
    )


def report(*arguments):
    done = load(*arguments, "--json", "-")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def checked(*arguments):
    run = report(*arguments, "--check")
    assert run["requests"]["succeeded"] == run["requests"]["total"]
    assert run["checked_rows"] > 0
    assert run["wrong_rows"] == 0
    return run


def public_trace(name):
    path = pathlib.Path(os.environ.get("QUIRE_TRACES", os.devnull), name)
    if not path.exists():
        pytest.skip(f"QUIRE_TRACES names no folder with {name}; docs/load.md says where to get it")
    return path


@pytest.fixture
def server():
    with serve(pages=1024) as running:
        yield running


def on_a_terminal(*arguments):
    """Starts a run, and returns once its progress bar shows that a request has ended."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        command(*arguments, "--json", "-"), stdout=subprocess.PIPE, stderr=theirs
    )
    os.close(theirs)
    drawn = b""
    while not re.search(rb"\b[1-9]\d*/\d+", drawn):
        drawn += os.read(ours, 4096)
    return process, ours


@pytest.mark.parametrize("transport", ["inline", "shm", "direct"])
@pytest.mark.parametrize(
    "model",
    [["tiny", "--layers", "2"], ["tiny-mla"], ["tiny-hybrid", "--kv-dtype", "fp8"]],
    ids=str,
)
def test_rows_are_right_through_hits_and_preemptions(transport, model):
    crowded = ["--shared-prefix", 48, "--token-budget", 64, "--pages", 18]
    run = checked(*SMALL, *crowded, "--transport", transport, "--model", *model)
    assert run["cached_tokens"] > 0
    assert run["preemptions"] > 0


@pytest.mark.parametrize("transport", ["inline", "direct"])
@pytest.mark.parametrize("model", ["tiny-linear", "tiny-shared"])
def test_only_layers_that_store_keys_take_memory(transport, model):
    run = checked(*SMALL, "--pages", 256, "--transport", transport, "--model", model)
    assert run["cache_bytes"] == 256 * TINY_PAGE_BYTES


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "gemma4_text", "sliding_window": 32, "num_key_value_heads": 1},
        {"model_type": "llama4_text", "attention_chunk_size": 24, "num_key_value_heads": 1},
        {
            "model_type": "mistral4",
            "kv_lora_rank": 256,
            "qk_nope_head_dim": 64,
            "qk_rope_head_dim": 64,
        },
    ],
    ids=lambda fields: fields["model_type"],
)
def test_heads_of_512_chunks_and_a_latent_of_320_are_served(tmp_path, fields):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(fields | sizes))
    checked(*SMALL, "--pages", 256, "--model", tmp_path)


@pytest.mark.parametrize(
    "mode",
    ["--cache-only", "--check --concurrency 1", "--check --concurrency 1 --transport direct"],
)
def test_each_size_is_run_and_a_host_tier_keeps_what_the_device_loses(tmp_path, mode):
    trace = tmp_path / "trace.csv"
    prompts = [f'0,65,1,"{[chat] * 5}"\n' for chat in [1, 2, 3, 4] * 2]
    trace.write_text("at,in,out,blocks\n" + "".join(prompts))
    names = "--columns time=at,input=in,output=out,hash_ids=blocks --time-unit s --block-size 16"
    sizes = "--model tiny --cache-size 160KiB,1MiB --host-cache-size 0,1MiB"
    run = report("--trace", trace, *f"{names} {sizes} {mode}".split())
    keys = "cache_bytes", "host_cache_bytes", "cached_tokens", "host_cached_tokens"
    assert [[size[key] for key in keys] for size in run["sizes"]] == [
        [160 << 10, 0, 0, 0],
        [160 << 10, 1 << 20, 256, 256],
        [1 << 20, 0, 256, 0],
        [1 << 20, 1 << 20, 256, 0],
    ]


def test_a_models_placeholder_ids_are_no_traces_tokens(tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"placeholder_ids": [0, 1, 2]}))
    run = report("--cache-only", "--model", tmp_path, "--limit", 2, "--shared-prefix", 64)
    assert run["cached_tokens"] == 64


def test_a_timed_run_says_when_it_sizes_the_default_model():
    done = load(*SMALL, "--transport", "direct", "--cache-size", "8MiB")
    assert done.returncode == 0
    assert "sized for the toy model `tiny`" in done.stderr


def test_a_limit_reads_only_the_start_of_an_endless_trace_that_has_no_prefix_data():
    rows = "echo TIMESTAMP,ContextTokens,GeneratedTokens; yes 2024-05-12 00:00:00,100,2"
    script = (
        f"({rows}) | {shlex.quote(str(PROGRAM))} load --cache-only --trace /dev/stdin --limit 7"
    )
    output = subprocess.check_output(script, shell=True, text=True, timeout=60)
    assert "7 succeeded" in output
    assert "The trace has no prefix data" in output


def test_tensors_travel_by_cuda_ipc():
    if "chooses cuda" not in subprocess.check_output([PROGRAM, "info"], text=True):
        pytest.skip("there is no GPU")
    checked(*SMALL, "--transport", "cuda-ipc", "--pages", 256, "--clients", 2)


def test_the_report_has_the_promised_keys_and_says_what_it_timed(tmp_path):
    paced = ["--backend", "cpu", "--rate", 200, "--clients", 3]
    done = load(*SMALL, *paced, "--json", tmp_path / "run.json")
    assert done.returncode == 0
    assert done.stderr == ""
    assert "attention only" in done.stdout
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["schema"] == "quire.load/1"
    assert run["requests"] == {"total": 8, "succeeded": 8, "failed": 0, "skipped": 0}
    assert run["offered_rate"] == pytest.approx(200)
    assert {"p50", "p90", "p99"} <= run["ttft_ms"].keys() & run["tpot_ms"].keys()
    tokens = run["input_tokens"] + run["output_tokens"]
    assert run["tokens_per_s"] * run["seconds"] == pytest.approx(tokens, rel=1e-3)
    page = (ROOT / "docs/load.md").read_text()
    assert [key for key in run if f"`{key}`" not in page] == []


def test_a_second_run_is_cold_unless_it_asks(server):
    prompts = ["--target", server.target, "--limit", 8, "--input-tokens", 256, "--output-tokens", 2]
    assert [checked(*prompts)["hit_rate"] for _ in range(2)] == [0, 0]
    assert [checked(*prompts, "--salt", "a")["hit_rate"] for _ in range(2)] == [0, 240 / 256]


def test_a_sweep_reports_its_trials():
    run = report(*SMALL, "--sweep", "--max-ttft", 1e6, "--max-tpot", 1e6)
    burst, paced = run["sweep"]["trials"]
    assert burst["rate"] is None
    assert run["sweep"]["best_rate"] == paced["rate"] == pytest.approx(run["offered_rate"])


def test_ctrl_c_ends_the_server_and_keeps_the_results():
    process, terminal = on_a_terminal("--limit", 10000, "--rate", 20, "--output-tokens", 2)
    children = pathlib.Path(f"/proc/{process.pid}/task/{process.pid}/children")
    servers = children.read_text().split() if children.exists() else []
    process.send_signal(signal.SIGINT)
    requests = json.loads(process.communicate(timeout=60)[0])["requests"]
    os.close(terminal)
    assert process.returncode == 1
    assert 0 < requests["succeeded"] == 10000 - requests["skipped"]
    assert not any(pathlib.Path("/proc", pid).exists() for pid in servers)


def test_a_server_that_dies_fails_the_rest_at_once(server):
    process, terminal = on_a_terminal("--target", server.target, "--limit", 10000, "--rate", 20)
    server.process.kill()
    run = json.loads(process.communicate(timeout=60)[0])
    os.close(terminal)
    assert process.returncode == 1
    assert run["failures"] == {"UNAVAILABLE": 10000 - run["requests"]["succeeded"]}


def test_a_damaged_trace_names_its_line_and_keeps_old_results(tmp_path):
    trace, results = tmp_path / "trace.csv", tmp_path / "run.json"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,many,4\n")
    results.write_text("earlier")
    done = load("--trace", trace, "--json", results)
    assert done.returncode == 1
    assert 'trace.csv: line 2: ContextTokens is "many"' in done.stderr
    assert results.read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--speed 2", "--speed has no effect without --trace"),
        ("--cache-only --check", "--check has no effect with --cache-only"),
        ("--max-ttft 5", "--max-ttft has no effect without --sweep"),
        ("--clients 4 --concurrency 2", "leaves some of the 4 clients idle"),
        ("--input-tokens 9,3", "--input-tokens is 9,3"),
        ("--token-budget 99 --max-step-tokens 64", "limits allow 64"),
        ("--backend nonesuch", "nonesuch"),
        ("--cache-only --cache-size 0", "--cache-size is 0"),
        ("--cache-only --cache-size 1GiB", "give --model"),
        ("--cache-only --model tiny --host-cache-size 1GiB", "nothing is then evicted"),
        ("--sweep --cache-size 1MiB,2MiB", "--sweep takes one size"),
        ("--trace t.csv --columns when=x", '--columns has "when=x"'),
        ("--block-size 16", "--block-size has no effect without --trace"),
        ("--target {} --host-cache-size 1GiB", "--host-cache-size has no effect with --target"),
        ("--tls-ca ca.crt", "--tls-ca has no effect without --target"),
        ("--target {} --tls-ca ''", "--tls-ca is empty"),
        ("--pages 2", "every request was skipped"),
        ("--target {} --model tiny", "--model has no effect with --target"),
        ("--target {} --transport shm", "start it with --allow-shm"),
    ],
)
def test_a_bad_command_names_its_cause(arguments, message, server):
    done = load(*shlex.split(arguments.format(server.target)))
    assert done.returncode == 1
    assert message in done.stderr


def test_the_manuals_first_example_runs():
    example = re.search(r"^quire load (.*)$", (ROOT / "docs/load.md").read_text(), re.M)
    assert report(*shlex.split(example[1], comments=True))["cached_tokens"] > 0


def test_the_azure_trace_runs_end_to_end():
    trace = public_trace("azure_conversation.csv")
    run = checked("--trace", trace, "--layers", 2, "--limit", 50, "--concurrency", 32)
    assert (run["input_tokens"], run["output_tokens"]) == (35245, 5795)


def test_the_mooncake_trace_has_its_known_hit_rate():
    trace = public_trace("mooncake_conversation.jsonl")
    run = report("--cache-only", "--trace", trace, "--page-size", 512)
    assert (run["cached_tokens"], run["input_tokens"]) == (54063104, 144793823)
