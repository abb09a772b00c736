"""Importing this module registers Quire with Hugging Face Transformers.

Load a model with attn_implementation="quire", or with "paged|quire" for continuous batching.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from quire.transformers import _forward, _mask

AttentionInterface.register("quire", _forward.padded_forward)
AttentionMaskInterface.register("quire", _mask.key_ranges)
AttentionInterface.register("paged|quire", _forward.paged_forward)
