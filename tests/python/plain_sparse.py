"""Packed caches, selected attention and an indexer, written out in plain torch."""

import torch

FP8 = torch.float8_e4m3fn
# The key's width, its FP8 elements, and how many of those share a scale.
FORMATS = {"latent656": (576, 512, 128), "latent584": (512, 448, 64), "index132": (128, 128, 128)}


def pack(keys, kv_format):
    """Keys [pages, page_size, dim] as bytes [pages, page_size, 1, N], and what those mean."""
    _, narrow, group = FORMATS[kv_format]
    groups = keys[..., :narrow].float().unflatten(-1, (-1, group))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    scales = exponents.exp2()
    stored = (groups / scales).to(FP8)
    tail = keys[..., narrow:].bfloat16().contiguous()
    meaning = torch.cat([(stored.double() * scales).flatten(-2), tail.double()], -1)

    def as_bytes(tensor):
        return tensor.flatten(2).view(torch.uint8)

    if kv_format == "latent656":
        pages = torch.cat([as_bytes(stored), as_bytes(scales), as_bytes(tail)], -1)
    elif kv_format == "latent584":
        rows = torch.cat([as_bytes(stored), as_bytes(tail)], -1)
        biased = torch.nn.functional.pad((exponents[..., 0] + 127).byte(), (0, 1))
        pages = torch.cat([rows.flatten(1), biased.flatten(1)], 1)
    else:
        pages = torch.cat([as_bytes(stored).flatten(1), as_bytes(scales).flatten(1)], 1)
    return pages.reshape(*keys.shape[:2], 1, -1), meaning


def latent_cache(kv_format, pages, page_size, device="cpu", dim=576):
    """A random cache, which is bfloat16 without a format, and its float64 keys by slot."""
    keys = torch.randn(pages, page_size, FORMATS[kv_format][0] if kv_format else dim).bfloat16()
    cache, meaning = pack(keys, kv_format) if kv_format else (keys[:, :, None], keys.double())
    cache = cache.to(device)
    if kv_format == "latent584":  # Engines pad these pages to a multiple of 576 bytes.
        size = page_size * 584
        padded = torch.nn.functional.pad(cache.flatten(1), (0, -size % 576), value=0xFF)
        cache = padded[:, :size].view(cache.shape)
    return cache, meaning.flatten(0, 1)


def random_entries(*shape, keys):
    """Lists with repeats, in which a quarter of the entries are -1."""
    entries = torch.randint(keys, shape, dtype=torch.int32)
    return entries.masked_fill(torch.rand(shape) < 0.25, -1)


def listed(keys, entries, count=None):
    """The rows of `keys` that one list names."""
    entries = entries.cpu().long()[:count]
    return keys[entries[(entries >= 0) & (entries < len(keys))]]


def attend_listed(q, keys, scale, sinks=None, values=None):
    """The output, the LSE without the sink and the largest score, of [tokens, heads, dim].

    keys[i] holds the rows that token i attends to. Without `values`, those are their first 512.
    """
    results = []
    for token, (query, rows) in enumerate(zip(q.cpu().double(), keys, strict=True)):
        scores = query @ rows.T * scale
        lse = scores.logsumexp(-1)
        total = lse if sinks is None else torch.logaddexp(lse, sinks.cpu().double())
        weights = (scores - total[:, None]).exp()
        largest = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).amax(-1)
        results.append(
            (weights @ (rows[:, :512] if values is None else values[token]), lse, largest)
        )
    return tuple(map(torch.stack, zip(*results, strict=True)))


def best_keys(q, weights, keys, visible, k):
    """For one token, the k best of the positions in the range `visible`, and then -1."""
    scores = weights.cpu().double() @ (q.cpu().double() @ keys[visible].T).relu()
    best = scores.sort(descending=True, stable=True).indices[:k].sort().values + visible.start
    return torch.nn.functional.pad(best, (0, k - len(best)), value=-1).int()
