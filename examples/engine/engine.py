"""Continuous batching over a quire.PagedKvCache, or over a session of a server, which is alike.

Each step is one batch: a tree of drafts for every request that is generating, and a chunk of one
prompt. Requests join and leave between steps.
"""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import islice

from drafts import Tree, draft


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and then what has been generated.
    max_length: int
    sequence: int | None = None  # The cache's handle, once admitted.
    stored: int = 0  # How many of the tokens the cache holds. Never the last.


@dataclass
class Work:
    """A request's part of a step."""

    request: Request
    tokens: list[int]
    positions: list[int]
    choices: int  # How many of the last tokens need the model's choice of a next one.
    tree: Tree | None = None


class Engine:
    """`on_finish(request)` is called while the request's sequence is still in the cache."""

    def __init__(self, model, cache, on_finish=None, max_running=8, chunk=128, tree_size=8):
        self.model, self.cache, self.on_finish = model, cache, on_finish
        self.max_running, self.chunk, self.tree_size = max_running, chunk, tree_size
        self.waiting, self.running = deque(), []
        self.counts = Counter()

    @property
    def busy(self):
        return bool(self.waiting or self.running)

    def step(self):
        self._admit()
        if not self.running:
            return
        batch, step = self._begin_step()
        with step:
            choices = self._choose(step, batch)
            paths = [
                work.tree.accepted_path(chosen) if work.tree else range(len(work.tokens))
                for work, chosen in zip(batch, choices, strict=True)
            ]
            step.commit(paths=paths)
        self.counts["steps"] += 1
        for work, chosen, path in zip(batch, choices, paths, strict=True):
            work.request.stored += len(path)
            if work.tree:
                self.counts["accepted drafts"] += len(path) - 1
                chosen = [chosen[node] for node in path]
            self._extend(work.request, chosen)

    def _admit(self):
        # One prompt at a time, so that each finds the pages of those before it.
        prefilling = any(len(request.tokens) - request.stored > 1 for request in self.running)
        if prefilling or not self.waiting or len(self.running) == self.max_running:
            return
        request = self.waiting.popleft()
        if request.sequence is None:
            request.sequence, request.stored = self.cache.admit(request.tokens)
            self.counts["reused tokens"] += request.stored
        self.running.append(request)

    def _begin_step(self):
        """Without room, the newest request waits again. It finds whichever of its pages remain."""
        batch = [self._work_of(request) for request in self.running]
        while True:
            tokens = {work.request.sequence: work.tokens for work in batch}
            masks = {work.request.sequence: work.tree.masks for work in batch if work.tree}
            try:
                return batch, self.cache.begin_step(tokens, tree_masks=masks)
            except MemoryError:
                if len(batch) == 1:
                    raise
            request = batch.pop().request
            self._release(request)
            self.waiting.appendleft(request)
            self.counts["preemptions"] += 1

    def _work_of(self, request):
        start, rest = request.stored, request.tokens[request.stored :]
        if len(rest) == 1:
            tree = draft(request.tokens, self.tree_size)
            positions = [start + depth for depth in tree.depths]
            return Work(request, tree.tokens, positions, len(tree.tokens), tree)
        tokens = rest[: self.chunk]
        return Work(request, tokens, list(range(start, start + len(tokens))), int(tokens == rest))

    def _choose(self, step, batch):
        """The model's choices, as a list for each of `batch`."""
        tokens, positions, rows = [], [], []
        for work in batch:
            tokens += work.tokens
            positions += work.positions
            rows += range(len(tokens) - work.choices, len(tokens))
        choices = iter(self.model.choose(step, tokens, positions, rows))
        return [list(islice(choices, work.choices)) for work in batch]

    def _extend(self, request, tokens):
        for token in tokens:
            request.tokens.append(token)
            if token in self.model.stop_tokens or len(request.tokens) >= request.max_length:
                if self.on_finish:
                    self.on_finish(request)
                self._release(request)
                return

    def _release(self, request):
        self.cache.free(request.sequence)
        request.sequence, request.stored = None, 0
        self.running.remove(request)
