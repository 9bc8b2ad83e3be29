"""The adapter through which torch sees every operation, as a custom operator that autograd and tracers know."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilery.arrays.interchange import as_array
from tilery.arrays.torch_tensors import TILERY_DTYPES
from tilery.kernels.sparse.reducers import EXTREMES
from tilery.sparse import gradients, torch_ops  # noqa: F401 (importing registers the gradients)
from tilery.sparse.adapters import ArrayAdapter
from tilery.support.dtypes import DType
from tilery.support.errors import ArgumentError


class TorchAdapter(ArrayAdapter):
    xp = torch

    def __init__(self, device: torch.device, is_watched: bool) -> None:
        self._device = device
        # torch.compile checks all that it has assumed before each run, which the other tracers do not.
        self.is_transformed = is_watched and not torch.compiler.is_dynamo_compiling()

    def add(self, first: Tensor, second: Tensor) -> Any:
        return torch_ops.add(first, second)

    def scatter_rows(self, src: Tensor, index: Tensor, rows: int, reduce: str, empty: str, with_arg: bool) -> Any:
        with_arg = with_arg or (reduce in EXTREMES and self._may_need_gradient(src))
        return torch_ops.scatter_rows(src, _with_size_check(index, rows), rows, reduce, empty, with_arg)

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
        transposed: Any = (None,) * 3,
    ) -> Any:
        """`transposed` is the graph's CSC form, if the caller has it."""
        with_arg = with_arg or (reduce in EXTREMES and (self._may_need_gradient(x) or self._may_need_gradient(rhs)))
        return torch_ops.reduce_segments(ptr, indices, x, rhs, op, reduce, empty, with_arg, *transposed)

    def edge_dots(self, x: Tensor, sources: Tensor, y: Tensor, targets: Tensor, heads: int) -> Any:
        return torch_ops.edge_dots(x, sources, y, targets, heads)

    def expand_pointers(self, ptr: Tensor, edges: int) -> Any:
        return torch_ops.expand_pointers(_with_size_check(ptr, edges), edges)

    def compress_indices(self, index: Tensor, rows: int) -> Any:
        return torch_ops.compress_indices(_with_size_check(index, rows), rows)

    def sort_edges(self, index: Tensor, rows: int) -> Any:
        return torch_ops.sort_edges(_with_size_check(index, rows), rows)

    def unwrap(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.as_tensor(np.asarray(value), device=self._device)
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
            raise ArgumentError("the graph operators have no forward-mode gradients; use backward() instead")
        return value

    def fill(self, out: Any, result: Any) -> Any:
        if not isinstance(out, Tensor):
            raise ArgumentError(f"out must be a torch tensor to take this result, got {type(out).__name__}")
        return out.copy_(result)

    def is_symbolic(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) or (isinstance(size, Tensor) and torch.jit.is_tracing())

    def integer(self, scalar: Any) -> Any:
        return scalar.long() if torch.jit.is_tracing() else int(scalar)

    def check_range(self, name: str, index: Any, limit: int) -> None:
        """A tracer cannot look at values, and a GPU's would be copied. The kernel that reads them checks them too."""
        if not (self.is_transformed or torch.compiler.is_compiling() or index.is_cuda):
            super().check_range(name, as_array(index.cpu(), name), limit)

    def dtype(self, array: Any) -> DType:
        if array.dtype not in TILERY_DTYPES:
            raise ArgumentError(f"kernels do not calculate with {array.dtype}")
        return TILERY_DTYPES[array.dtype]

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(torch, dtype.name))

    def repeating_axes(self, array: Any) -> list[int]:
        return [] if self.is_transformed else [axis for axis, stride in enumerate(array.stride()) if not stride]

    def detached(self, array: Any) -> Any:
        return array.detach()

    def snapshot(self, array: Any) -> Any:
        return array.clone()

    def needs_gradient(self, array: Any) -> bool:
        return array is not None and array.requires_grad and torch.is_grad_enabled()

    def _may_need_gradient(self, array: Any) -> bool:
        """A trace may be replayed on tensors that require grad, and vmap hides that its tensors do."""
        return self.is_transformed or self.needs_gradient(array)

    def ignoring_float_errors(self) -> Any:
        return nullcontext()


def _with_size_check(operand: Tensor, size: Any) -> Any:
    """jit.trace gives sizes as tensors, but records an operator's size as a constant. The trace must check it."""
    return torch_ops.expect_size(operand, size, int(size)) if isinstance(size, Tensor) else operand
