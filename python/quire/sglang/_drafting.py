"""Serves the draft model of EAGLE, of MTP or of a standalone draft."""

import copy
import functools
from typing import Any

from sglang.srt.speculative.draft_utils import DraftBackendFactory

from quire.sglang._backend import QuireAttnBackend
from quire.sglang._batch import Drafts


class QuireDraftSteps:
    """A backend for each step in which the draft model extends its branches by a token."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, branches: int, steps: int) -> None:
        if branches > 1 and runner.page_size > 1:
            raise NotImplementedError(
                f"page_size is {runner.page_size}, but Quire's plugin drafts trees only in pages "
                "of 1; set that, or --speculative-eagle-topk 1"
            )
        self._branches, self._steps = branches, steps
        first = QuireAttnBackend(runner)
        # These take turns with the same plans. The last step's token needs no forward pass.
        self.attn_backends = [copy.copy(first) for _ in range(steps - 1)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each graph makes its own plans, so there is nothing to allocate beforehand."""

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """A graph reads the batch's own tensors."""

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_idle():
            return
        by_branch = forward_batch.out_cache_loc.view(-1, self._steps)
        by_step = by_branch.T.contiguous()
        for step, backend in enumerate(self.attn_backends):
            if self._branches == 1:
                drafts = Drafts(by_step[step], queries=1, uncounted=step + 1)
            else:
                drafts = Drafts(by_step[step], self._branches, branches=by_branch[:, : step + 1])
            backend.start(forward_batch, drafts)

    init_forward_metadata = init_forward_metadata_in_graph


@functools.cache
def offer_to_draft_models(name: str) -> None:
    """SGLang looks a draft's backend up in a table that it builds anew for each call."""
    look_up = DraftBackendFactory._create_backend

    def look_up_with_quire(
        factory: Any,
        backend_name: str,
        backend_map: dict[str, Any],
        error_template: str,
        stamps_children: bool = False,
    ) -> Any:
        def create() -> tuple[str, object]:
            runner = factory.draft_model_runner
            if stamps_children:
                return name, QuireDraftSteps(runner, factory.topk, factory.speculative_num_steps)
            return name, QuireAttnBackend(runner)

        table = backend_map | {name: create}
        return look_up(factory, backend_name, table, error_template, stamps_children)

    DraftBackendFactory._create_backend = look_up_with_quire
