"""The frame in which torch sees every operation."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilery.dtypes import DTYPES, DType
from tilery.errors import ArgumentError
from tilery.grouping import gradients, torch_ops  # noqa: F401 (importing registers the gradients)
from tilery.grouping.frames import Frame
from tilery.kernels.sparse.reducers import EXTREMES

_DTYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}


class TorchFrame(Frame):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def add(self, first: Tensor, second: Tensor) -> Any:
        return torch_ops.add(first, second)

    def scatter_rows(self, src: Tensor, index: Tensor, rows: int, reduce: str, empty: str, with_arg: bool) -> Any:
        return torch_ops.scatter_rows(
            src, index, rows, reduce, empty, with_arg or (reduce in EXTREMES and self.needs_gradient(src))
        )

    def gather_rows(self, src: Tensor, index: Tensor, pads: bool) -> Any:
        return torch_ops.gather_rows(src, index, pads)

    def reduce_segments(
        self,
        ptr: Any,
        indices: Any,
        x: Any,
        rhs: Any,
        op: str,
        reduce: str,
        empty: str,
        with_arg: bool,
        back: Any = (None,) * 3,
    ) -> Any:
        """`back` is the transposed structure, if the caller has it."""
        with_arg = with_arg or (reduce in EXTREMES and (self.needs_gradient(x) or self.needs_gradient(rhs)))
        return torch_ops.reduce_segments(ptr, indices, x, rhs, op, reduce, empty, with_arg, *back)

    def expand_pointers(self, ptr: Tensor, edges: int) -> Any:
        return torch_ops.expand_pointers(ptr, edges)

    def compress_indices(self, index: Tensor, rows: int) -> Any:
        return torch_ops.compress_indices(index, rows)

    def sort_edges(self, index: Tensor, rows: int) -> Any:
        return torch_ops.sort_edges(index, rows)

    def take(self, value: Any) -> Any:
        return value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value), device=self._device)

    def fill(self, out: Any, result: Any) -> Any:
        if not isinstance(out, Tensor):
            raise ArgumentError(f"out must be a torch tensor to take this result, got {type(out).__name__}")
        return out.copy_(result)

    def check_range(self, name: str, index: Any, limit: int) -> None:
        if not torch.compiler.is_compiling():  # which cannot look at values; the kernel that reads them will
            super().check_range(name, index.cpu().numpy(), limit)

    def dtype(self, array: Any) -> DType:
        if array.dtype not in _DTYPES:
            raise ArgumentError(f"kernels do not calculate with {array.dtype}")
        return _DTYPES[array.dtype]

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(torch, dtype.name))

    def strides(self, array: Any) -> Any:
        return array.stride()

    def constant(self, array: Any) -> Any:
        return array.detach()

    def snapshot(self, array: Any) -> Any:
        return array.clone()

    def needs_gradient(self, array: Any) -> bool:
        return array is not None and array.requires_grad and torch.is_grad_enabled()

    def quiet(self) -> Any:
        return nullcontext()
