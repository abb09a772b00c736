"""SGLang's masks of draft trees as Quire's."""

import torch
from torch import Tensor

MAX_TREE = 64


def tree_words(mask: Tensor, seq_lens: Tensor, drafts: int) -> Tensor:
    """Quire's tree_mask, without waiting for the device.

    Args:
        mask: Flat, with a row for each draft. The row has a column for each draft of its request,
            and in SGLang's full layout first one for each earlier token.
        seq_lens: [requests]: the tokens before the drafts.
        drafts: Of each request.
    """
    columns = torch.arange(drafts, device=mask.device)
    if len(mask) != len(seq_lens) * drafts * drafts:
        row_ends = (seq_lens[:, None] + drafts).expand(-1, drafts).flatten().cumsum(0)
        mask = mask[row_ends[:, None] - drafts + columns]
    return (mask.view(-1, drafts).long() << columns).sum(1)
