"""A cache of random keys in shuffled pages, written and read without Quire."""

import torch
from torch import Tensor

from quire.compare.sparse.cases import PAGE, SparseCase

FP8 = torch.float8_e4m3fn
_PAGES_AT_ONCE = 4096  # Bounds the memory that filling takes.
_EXPONENT_BIAS = 127


class Pages:
    """Standard normal keys, `length` for each of the case's sequences."""

    def __init__(self, case: SparseCase, length: int, device: torch.device) -> None:
        self._case = case
        count, size = case.batch * length // PAGE, PAGE * case.token_bytes
        padding = -size % 576 if case.kv_format == "latent584" else 0  # As engines pad them.
        self.memory = torch.zeros(count, size + padding, dtype=torch.uint8, device=device)
        self.table = torch.randperm(count, device=device).int().view(case.batch, -1)
        for pages in self.memory.split(_PAGES_AT_ONCE):
            self._fill(*self._parts(pages))

    def view(self, memory: Tensor) -> Tensor:
        """`memory`, or a copy of it, in the shape that kernels take."""
        if self._case.kv_format is None:
            return memory.view(torch.bfloat16).view(-1, 1, self._case.dim)
        return memory[:, : PAGE * self._case.token_bytes].view(len(memory), PAGE, 1, -1)

    def slots(self, positions: Tensor) -> Tensor:
        """Of `positions`, whose first axis is the sequences."""
        pages = self.table.gather(1, positions.flatten(1) // PAGE).view(positions.shape)
        return (pages * PAGE + positions % PAGE).int()

    def keys(self, slots: Tensor) -> Tensor:
        """In float64."""
        narrow, scales, tail = (
            part[slots.long() // PAGE, slots.long() % PAGE] for part in self._parts(self.memory)
        )
        parts = [tail.view(torch.bfloat16).double()] if tail.numel() else []
        if narrow.numel():
            if self._case.kv_format == "latent584":
                scales = (scales.double() - _EXPONENT_BIAS).exp2()
            else:
                scales = scales.view(torch.float32)
            groups = narrow.view(FP8).float().double().unflatten(1, (scales.shape[1], -1))
            parts.insert(0, (groups * scales[..., None]).flatten(1))
        return torch.cat(parts, 1)

    def _parts(self, pages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The bytes of each token's FP8 elements, of their scales and of its bf16 elements."""

        def tokens(start: int, size: int) -> Tensor:
            return pages[:, PAGE * start : PAGE * (start + size)].unflatten(1, (PAGE, size))

        match self._case.kv_format:
            case "latent656":
                rows = tokens(0, 656)
                return rows[..., :512], rows[..., 512:528], rows[..., 528:]
            case "latent584":
                rows = tokens(0, 576)
                return rows[..., :448], tokens(576, 8)[..., :7], rows[..., 448:]
            case "index132":
                rows = tokens(0, 128)
                return rows, tokens(128, 4), rows[..., :0]
        rows = tokens(0, self._case.token_bytes)
        return rows[..., :0], rows[..., :0], rows

    def _fill(self, narrow: Tensor, scales: Tensor, tail: Tensor) -> None:
        if tail.numel():
            tail.view(torch.bfloat16).normal_()
        if not narrow.numel():
            return
        as_exponents = self._case.kv_format == "latent584"
        target = scales if as_exponents else scales.view(torch.float32)
        # Scales differ, so that a kernel which reads the wrong one is caught.
        exponents = torch.randint(-6, -3, target.shape, device=target.device)
        powers = exponents.float().exp2()
        target.copy_(exponents + _EXPONENT_BIAS if as_exponents else powers)
        groups = torch.randn(narrow.shape, device=narrow.device).unflatten(2, (target.shape[2], -1))
        narrow.copy_((groups / powers[..., None]).flatten(2).to(FP8).view(torch.uint8))
