"""The sparse primitives as torch custom operators, each with a fake implementation that gives only its shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilery.arrays.interchange import as_array
from tilery.kernels.sparse import pointers, scatters, segments
from tilery.kernels.sparse.edge_dots import edge_dots as dots_kernel
from tilery.sparse.adapters import torch_view
from tilery.support.errors import ArgumentError
from tilery.support.forks import import_module


def _operator(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    for_gpu: Callable[..., Any] | None = None,
) -> Any:
    def tensor(array: Any) -> Tensor:
        return torch.empty(0, dtype=torch.int64, device="cpu") if array is None else torch_view(array)

    def run(*given: Any) -> Any:
        result = kernel(*(as_array(each, name) if isinstance(each, Tensor) else each for each in given))
        return tuple(map(tensor, result)) if isinstance(result, tuple) else tensor(result)

    operator = torch.library.custom_op(f"tilery::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_kernel("cuda", for_gpu or partial(_on_gpu, name))
    return operator


def _on_gpu(name: str, *given: Any) -> Any:
    return getattr(import_module("tilery.sparse.on_gpu"), name)(*given)


def _with_arg(like: Tensor, shape: Sequence[int], with_arg: bool) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape), like.new_empty(shape if with_arg else (0,), dtype=torch.int64)


def _fake_reduction(
    ptr: Any, indices: Any, x: Any, rhs: Any, op: str, reduce: str, empty: str, with_arg: bool, *_: Any
) -> Any:
    values = rhs if x is None else x
    return _with_arg(values, (rhs.shape[0] if x is None else 1, ptr.shape[1] - 1, values.shape[-1]), with_arg)


def _expect_size(operand: Any, size: Any, traced: int, copy: Callable[[Any], Any] = np.ndarray.copy) -> Any:
    if size != traced:
        raise ArgumentError(
            f"torch.jit.trace fixed a size at {traced}, but these inputs need {size}; "
            "trace again, give a constant dim_size, or use torch.export with dynamic shapes"
        )
    return copy(operand)


expect_size = _operator(
    "expect_size",
    "(Tensor operand, Tensor size, int traced) -> Tensor",
    _expect_size,
    lambda operand, *_: operand.new_empty(operand.shape),
    lambda operand, size, traced: _expect_size(
        operand, size, traced, partial(torch.clone, memory_format=torch.contiguous_format)
    ),
)
add = _operator(
    "add", "(Tensor first, Tensor second) -> Tensor", scatters.add, lambda first, _: first.new_empty(first.shape)
)
reduce_segments = _operator(
    "reduce_segments",
    "(Tensor ptr, Tensor? indices, Tensor? x, Tensor? rhs, str op, str reduce, str empty, bool with_arg, "
    "Tensor? transposed_ptr, Tensor? transposed_indices, Tensor? transposed_order) -> (Tensor, Tensor)",
    lambda *given: segments.reduce_segments(*given[:8]),
    _fake_reduction,
)
scatter_rows = _operator(
    "scatter_rows",
    "(Tensor src, Tensor index, SymInt rows, str reduce, str empty, bool with_arg) -> (Tensor, Tensor)",
    scatters.scatter_rows,
    lambda src, index, rows, reduce, empty, with_arg: _with_arg(src, (src.shape[0], rows, src.shape[2]), with_arg),
)
gather_rows = _operator(
    "gather_rows",
    "(Tensor src, Tensor index, bool pads) -> Tensor",
    scatters.gather_rows,
    lambda src, index, pads: src.new_empty((src.shape[0], index.shape[1], src.shape[2])),
)
edge_dots = _operator(
    "edge_dots",
    "(Tensor x, Tensor sources, Tensor y, Tensor targets, SymInt heads) -> Tensor",
    dots_kernel,
    lambda x, sources, y, targets, heads: x.new_empty((sources.shape[0], heads)),
)
expand_pointers = _operator(
    "expand_pointers",
    "(Tensor ptr, SymInt edges) -> Tensor",
    pointers.expand_pointers,
    lambda ptr, edges: ptr.new_empty((ptr.shape[0], edges), dtype=torch.int64),
)
compress_indices = _operator(
    "compress_indices",
    "(Tensor index, SymInt rows) -> Tensor",
    pointers.compress_indices,
    lambda index, rows: index.new_empty((index.shape[0], rows + 1), dtype=torch.int64),
)
sort_edges = _operator(
    "sort_edges",
    "(Tensor index, SymInt rows) -> (Tensor, Tensor)",
    pointers.sort_edges,
    lambda index, rows: (index.new_empty(rows + 1, dtype=torch.int64), index.new_empty(index.shape, dtype=torch.int64)),
)
