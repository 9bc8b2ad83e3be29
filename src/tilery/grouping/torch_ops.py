"""The sparse primitives as torch operators, with gradients that are made of the same primitives."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilery.arrays.interchange import as_array
from tilery.dtypes import DTYPES, DType
from tilery.errors import ArgumentError
from tilery.grouping.frames import Frame, torch_view
from tilery.kernels.sparse import pointers, scatters, segments
from tilery.kernels.sparse.reducers import EXTREMES

_DTYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}


def _operator(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def tensor(array: Any) -> Tensor:
        return torch.empty(0, dtype=torch.int64) if array is None else torch_view(array)

    def run(*given: Any) -> Any:
        result = kernel(*(as_array(each, name) if isinstance(each, Tensor) else each for each in given))
        return tuple(map(tensor, result)) if isinstance(result, tuple) else tensor(result)

    operator = torch.library.custom_op(f"tilery::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    return operator


def _with_arg(like: Tensor, shape: Sequence[int], with_arg: bool) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), like.new_empty(shape if with_arg else (0,), dtype=torch.int64)


def _fake_reduction(
    ptr: Any, indices: Any, x: Any, rhs: Any, op: str, reduce: str, empty: str, with_arg: bool, *_: Any
) -> Any:
    values = rhs if x is None else x
    return _with_arg(values, (rhs.shape[0] if x is None else 1, ptr.shape[1] - 1, values.shape[-1]), with_arg)


_add = _operator(
    "add", "(Tensor first, Tensor second) -> Tensor", scatters.add, lambda first, _: first.new_empty(first.shape)
)
_reduce = _operator(
    "reduce_segments",
    "(Tensor ptr, Tensor? indices, Tensor? x, Tensor? rhs, str op, str reduce, str empty, bool with_arg, "
    "Tensor? back_ptr, Tensor? back_indices, Tensor? back_order) -> (Tensor, Tensor)",
    lambda *given: segments.reduce_segments(*given[:8]),
    _fake_reduction,
)
_scatter = _operator(
    "scatter_rows",
    "(Tensor src, Tensor index, SymInt rows, str reduce, str empty, bool with_arg) -> (Tensor, Tensor)",
    scatters.scatter_rows,
    lambda src, index, rows, reduce, empty, with_arg: _with_arg(src, (src.shape[0], rows, src.shape[2]), with_arg),
)
_gather = _operator(
    "gather_rows",
    "(Tensor src, Tensor index, bool pads) -> Tensor",
    scatters.gather_rows,
    lambda src, index, pads: src.new_empty((src.shape[0], index.shape[1], src.shape[2])),
)
_expand = _operator(
    "expand_pointers",
    "(Tensor ptr, SymInt edges) -> Tensor",
    pointers.expand_pointers,
    lambda ptr, edges: ptr.new_empty((ptr.shape[0], edges), dtype=torch.int64),
)
_compress = _operator(
    "compress_indices",
    "(Tensor index, SymInt rows) -> Tensor",
    pointers.compress_indices,
    lambda index, rows: index.new_empty((index.shape[0], rows + 1), dtype=torch.int64),
)
_sort = _operator(
    "sort_edges",
    "(Tensor index, SymInt rows) -> (Tensor, Tensor)",
    pointers.sort_edges,
    lambda index, rows: (index.new_empty(rows + 1, dtype=torch.int64), index.new_empty(index.shape, dtype=torch.int64)),
)


class TorchFrame(Frame):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def add(self, first: Tensor, second: Tensor) -> Any:
        return _add(first, second)

    def scatter_rows(self, src: Tensor, index: Tensor, rows: int, reduce: str, empty: str, with_arg: bool) -> Any:
        return _scatter(src, index, rows, reduce, empty, with_arg or (reduce in EXTREMES and self.needs_gradient(src)))

    def gather_rows(self, src: Tensor, index: Tensor, pads: bool) -> Any:
        return _gather(src, index, pads)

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
        return _reduce(ptr, indices, x, rhs, op, reduce, empty, with_arg, *back)

    def expand_pointers(self, ptr: Tensor, edges: int) -> Any:
        return _expand(ptr, edges)

    def compress_indices(self, index: Tensor, rows: int) -> Any:
        return _compress(index, rows)

    def sort_edges(self, index: Tensor, rows: int) -> Any:
        return _sort(index, rows)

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


def _keep(ctx: Any, inputs: Sequence[Any], output: Any, needed: Callable[[int], bool]) -> None:
    """Of a tensor whose values are not `needed`, only the shape is kept."""
    ctx.shapes = [each.shape if isinstance(each, Tensor) else None for each in inputs]
    ctx.options = [each for each in inputs if isinstance(each, str | bool)]
    kept = [each if isinstance(each, Tensor) and needed(place) else None for place, each in enumerate(inputs)]
    ctx.save_for_backward(*kept, output[1] if isinstance(output, tuple) else None)


def _to_extremes(gradient: Tensor, arg: Tensor, length: int) -> Tensor:
    """An arg of `length` is that of an empty row."""
    return gradient.new_zeros((arg.shape[0], length + 1, arg.shape[2])).scatter_add_(1, arg, gradient)[:, :length]


def _gather_gradient(ctx: Any, gradient: Tensor) -> Any:
    rows, (pads,) = ctx.shapes[0][1], ctx.options
    return _scatter(gradient, ctx.saved_tensors[1], rows + pads, "sum", "zero", False)[0][:, :rows], None, None


def _scatter_gradient(ctx: Any, gradient: Tensor, _: Any) -> Any:
    (src, index, *_, arg), reduce, rows = ctx.saved_tensors, ctx.options[0], gradient.shape[1]
    if reduce in EXTREMES:
        return _to_extremes(gradient, arg, index.shape[1]), *[None] * 5

    def over_group(values: Tensor, how: str) -> Any:
        return _gather(_scatter(values, index, rows, how, "zero", False)[0], index, False)

    if reduce.startswith("mean"):
        counts = _scatter(torch.ones_like(index[..., None], dtype=torch.int64), index, rows, "sum", "zero", False)[0]
        gradient = gradient / counts.clamp(min=1)
    spread = _gather(gradient, index, False)
    if reduce == "mul":  # the product of the others, also where some are zero
        is_zero = src == 0
        safe, zeros = torch.where(is_zero, 1, src), torch.where(is_zero, src, 0)
        others = over_group(is_zero.int(), "sum") - is_zero.int()
        factor = torch.where(others == 0, 1, torch.where(others == 1, over_group(zeros, "sum") - zeros, 0))
        spread = spread * over_group(safe, "mul") / safe * factor
    return spread, *[None] * 5


def _by_operand(
    op: str, gradient: Tensor, left: Callable[[], Tensor], right: Callable[[], Tensor], side: int
) -> Tensor:
    """The gradient of one operand of op(left, right), edge by edge."""
    if op == "mul":
        return gradient * (left() if side else right())
    if op == "div":
        return -gradient * left() / (right() * right()) if side else gradient / right()
    return -gradient if op == "sub" and side else gradient


def _reduction_gradient(ctx: Any, gradient: Tensor, _: Any) -> Any:
    (ptr, indices, x, rhs, *_, back_ptr, back_indices, back_order, arg), (op, reduce, *_) = (
        ctx.saved_tensors,
        ctx.options,
    )
    x_shape, rhs_shape = ctx.shapes[2:4]
    edges = rhs_shape[1] if indices is None else indices.shape[0]
    wanted, for_x, for_rhs = ctx.needs_input_grad[2:4], None, None
    if reduce in EXTREMES and edges:
        source = (
            None
            if indices is None
            else torch.cat([indices.long(), indices.new_full((1,), x_shape[0], dtype=torch.int64)])[arg]
        )

        def left() -> Tensor:
            return x[None].gather(1, source.clamp(max=x_shape[0] - 1))  # type: ignore[union-attr]

        def right() -> Tensor:
            return torch.cat([rhs, torch.ones_like(rhs[:, :1])], 1).expand(-1, -1, arg.shape[2]).gather(1, arg)

        if wanted[0]:
            for_x = _to_extremes(_by_operand(op, gradient, left, right, 0), source, x_shape[0])[0]
        if wanted[1]:
            for_rhs = _to_extremes(_by_operand(op, gradient, left, right, 1), arg, edges)
    else:
        if reduce == "mean":
            gradient = gradient / ptr.diff().clamp(min=1)[..., None]
        if wanted[0]:
            if back_ptr is None:
                back_ptr, back_indices, back_order = transposed(TorchFrame(ptr.device), ptr, indices, x_shape[0])
            scale = _gather(rhs, back_order[None], False) if op in ("mul", "div") else None
            way = "copy_lhs" if scale is None else op
            for_x = _reduce(back_ptr, back_indices, gradient[0], scale, way, "sum", "zero", False, None, None, None)[0][
                0, : x_shape[0]
            ]
        if wanted[1]:
            rows = _expand(ptr, edges)
            spread = _gather(gradient, rows, True)
            for_rhs = _by_operand(
                op, spread, lambda: _gather(x[None], _sources(indices, rows, ptr, x_shape[0]), True), lambda: rhs, 1
            )
    return None, None, for_x, None if for_rhs is None else for_rhs.sum_to_size(rhs_shape), *[None] * 7


def _sources(indices: Any, rows: Any, ptr: Any, sources: int) -> Any:
    """With one past the last for the edges that no row covers, whose own indices mean nothing."""
    return torch.where(rows < ptr.shape[1] - 1, indices, sources)


def transposed(frame: Frame, ptr: Any, indices: Any, sources: int) -> tuple[Any, Any, Any]:
    """The pointers, indices and edges' order of the structure that leads from rows back to sources."""
    rows = frame.expand_pointers(ptr, indices.shape[0])
    back_ptr, order = frame.sort_edges(_sources(indices, rows, ptr, sources)[0], sources + 1)
    targets = frame.gather_rows(rows[..., None], order[None], False)[0, :, 0]
    return back_ptr[None, :-1], targets.clip(max=ptr.shape[1] - 2), order


_add.register_autograd(lambda ctx, gradient: (gradient, gradient))
_gather.register_autograd(
    _gather_gradient, setup_context=lambda ctx, inputs, output: _keep(ctx, inputs, output, lambda place: place == 1)
)
_scatter.register_autograd(
    _scatter_gradient,
    setup_context=lambda ctx, inputs, output: _keep(
        ctx, inputs, output, lambda place: place == 1 or inputs[3] == "mul"
    ),
)
_reduce.register_autograd(
    _reduction_gradient,
    setup_context=lambda ctx, inputs, output: _keep(
        ctx, inputs, output, lambda place: place not in (2, 3) or inputs[4] in ("mul", "div")
    ),
)
