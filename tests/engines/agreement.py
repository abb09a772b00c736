"""Compares what two runs of an engine generated."""

import numpy as np


def largest_difference(ours, theirs):
    """Of the log-probabilities of the whole vocabulary, while both runs have the same context."""
    largest = 0.0
    for a, b in zip(ours["requests"], theirs["requests"], strict=True):
        for step, (token_a, token_b) in enumerate(zip(a["tokens"], b["tokens"], strict=True)):
            difference = np.abs(np.subtract(a["logprobs"][step], b["logprobs"][step])).max()
            largest = np.maximum(largest, difference)  # Unlike max, this keeps a NaN.
            if token_a != token_b:
                break
    return largest


def tokens(run):
    return [request["tokens"] for request in run["requests"]]


def cached_tokens(run):
    return sum(request["cached"] for request in run["requests"])
