"""Steps that real vLLM gave the plugin, replayed through its layers without vLLM.

A recording has one layer's strides, lengths, tables and slots; tests/engines/test_vllm.py makes
them. The numbers in the tensors are random. On a GPU one graph is captured on a dummy batch, as
vLLM does, and replayed for every step.
"""

import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from plain_attention import assert_close, attend, normal

from quire.vllm._layers import GqaLayer, LatentLayer, Step

RECORDINGS = sorted((Path(__file__).parent / "recorded").glob("*.json"))
DTYPE = torch.bfloat16


def strided(layout, rows, device):
    """A tensor of `rows` tokens with a recorded layout."""
    shape = rows, *layout["shape"]
    return torch.empty_strided(shape, layout["strides"], dtype=DTYPE, device=device).zero_()


def stored(rows, scale, fp8):
    """What a cache gives back of `rows`."""
    if not fp8:
        return rows.cpu().double()
    return (rows.float() / scale).to(torch.float8_e4m3fn).cpu().double() * scale.cpu()


class Replay:
    """Persistent input buffers, with room for padding, and a plain copy of the cache."""

    def __init__(self, recording, device, fp8, head_major):
        self.recording, self.fp8 = recording, fp8
        steps = recording["steps"]
        self.tokens = max(len(step["slots"]) for step in steps) + 3
        sequences = max(len(step.get("seq_lens", ())) for step in steps) + 1
        width = max(len(row) for step in steps for row in step.get("block_table", ()))
        self.slots = torch.full((self.tokens,), -1, device=device)
        self.offsets = torch.arange(sequences + 1, dtype=torch.int32, device=device)
        self.lens = torch.ones(sequences, dtype=torch.int32, device=device)
        self.table = torch.zeros(sequences, width, dtype=torch.int32, device=device)
        self.query = [strided(part, self.tokens, device) for part in recording["query"]]
        self.key, self.value = (
            strided(recording[x], self.tokens, device) for x in ("key", "value")
        )
        self.scales = torch.tensor(0.03, device=device), torch.tensor(0.02, device=device)
        self.latent = len(self.query) == 2
        self.block_size = recording["cache"]["shape"][-2]
        self.cache = self._empty_cache(device, head_major)
        self.written = {}
        self.sinks = None
        if self.latent:
            self.layer = LatentLayer(scale=recording["scale"], latent_dim=self.key.shape[-1])
            return
        self.layer = GqaLayer(scale=recording["scale"], sliding_window=recording["sliding_window"])
        if recording["has_sinks"]:
            self.sinks = normal(self.query[0].shape[1], device=device) + 3
        self.layer.sinks = self.sinks

    def _empty_cache(self, device, head_major):
        blocks = max(max(step["slots"]) for step in self.recording["steps"]) // self.block_size + 1
        layout = self.recording["cache"]
        dtype = torch.uint8 if self.fp8 else DTYPE
        shape = blocks, *layout["shape"]
        cache = torch.empty_strided(shape, layout["strides"], dtype=dtype, device=device)
        if head_major:
            cache = cache.contiguous()
        return cache.fill_(0xFF if self.fp8 else torch.nan)

    def metadata(self):
        return Step(
            query_start_loc=self.offsets,
            seq_lens=self.lens,
            block_table=self.table,
            block_size=self.block_size,
            num_tokens=self.tokens,
            max_query_len=self.tokens,
        )

    def forward(self, step):
        if self.latent:
            self.layer.write(self.key, self.value, self.cache, self.slots, self.scales[0])
            return self.layer.attend(step, tuple(self.query), self.cache, self.scales[0])[0]
        output = torch.empty(self.query[0].shape, dtype=DTYPE, device=self.cache.device)
        self.layer.write(self.key, self.value, self.cache, self.slots, self.scales)
        self.layer.attend(step, self.query[0], self.cache, output, self.scales)
        return output

    def load(self, step):
        """Pads as vLLM does: slot -1, a repeated offset, length 0 and the null block."""
        offsets = step.get("query_start_loc", [0])
        for buffer, values, padding in (
            (self.slots, step["slots"], -1),
            (self.offsets, offsets, offsets[-1]),
            (self.lens, step.get("seq_lens", []), 0),
            (self.table, step.get("block_table", []), 0),
        ):
            buffer.fill_(padding)
            if values:
                buffer[: len(values)] = torch.tensor(values)
        for tensor in (*self.query, self.key, self.value):
            tensor.copy_(normal(*tensor.shape))
        keys, values = self.key, self.value
        if self.latent:
            keys, values = torch.cat([keys[:, None], values], -1), keys[:, None]
        keys = stored(keys, self.scales[0], self.fp8)
        values = stored(values, self.scales[0 if self.latent else 1], self.fp8)
        self.written |= {slot: (keys[i], values[i]) for i, slot in enumerate(step["slots"])}

    def check(self, step, output):
        window, size = self.recording["sliding_window"], self.block_size
        query = torch.cat(self.query, -1)
        for index, (start, end) in enumerate(pairwise(step.get("query_start_loc", []))):
            length, blocks = step["seq_lens"][index], step["block_table"][index]
            first = max(length - (end - start) - window + 1, 0) if window else 0
            seen = [self.written[blocks[j // size] * size + j % size] for j in range(first, length)]
            expected, _ = attend(
                query[start:end],
                *(torch.stack(rows) for rows in zip(*seen, strict=True)),
                causal=True,
                window=(window - 1 if window else -1, -1),
                scale=self.recording["scale"],
                sinks=self.sinks,
            )
            assert_close(output[start:end], expected)


@pytest.mark.parametrize("head_major", [False, True], ids=["as-recorded", "head-major"])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_recorded_steps_match_plain_attention(path, fp8, head_major, device):
    recording = json.loads(path.read_text())
    replay = Replay(recording, device, fp8, head_major)
    metadata = replay.metadata()
    if device == "cuda":
        replay.forward(metadata)  # vLLM warms up with the metadata that it then captures.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = replay.forward(metadata)
        del metadata
    assert any("seq_lens" in step for step in recording["steps"])
    for step in recording["steps"]:
        replay.load(step)
        if device == "cuda":
            graph.replay()
        else:
            output = replay.forward(metadata)
        replay.check(step, output)


def test_every_kind_of_layer_has_a_recording():
    assert [path.stem for path in RECORDINGS] == ["deepseek", "gemma-3", "gpt-oss", "llama"]
