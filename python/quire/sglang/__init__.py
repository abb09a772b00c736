"""Quire as SGLang's attention backend: `--attention-backend quire`, for GQA and MLA models.

SGLang finds this plugin by itself once the package is installed. docs/engines.md has the details.
"""

from typing import Any

__all__ = ["register"]

_NAME = "quire"


def register() -> None:
    """Adds Quire's name to SGLang's choices. SGLang calls this in each of its processes."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    register_attention_backend(_NAME)(_create_backend)
    if _NAME not in choices.ATTENTION_BACKEND_CHOICES:
        choices.add_attention_backend_choices([_NAME])


def _create_backend(runner: Any) -> Any:
    from quire.sglang._backend import QuireAttnBackend

    backend = QuireAttnBackend(runner)
    if runner.use_mla_backend:
        from quire.sglang._mla import choose_forms

        choose_forms(_NAME, runner.model_config.hf_text_config)
    if runner.is_draft_worker:
        from quire.sglang._drafting import offer_to_draft_models

        offer_to_draft_models(_NAME)
    return backend
