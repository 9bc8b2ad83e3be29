"""The gradients of the shortcuts, as autograd functions, which cost a fraction of what custom operators do.

A forward pass may be handed its result, in a list so that autograd does not take it for an input. Each backward pass is
made of these functions again, and so has a gradient too. One that torch must see, as under `vmap`, takes the general
path.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilery.arrays.torch_tensors import are_plain
from tilery.kernels.sparse import small_graphs
from tilery.kernels.sparse.graphs import Csr
from tilery.sparse import gradients, launches, torch_ops  # noqa: F401 (importing registers the gradients)
from tilery.sparse.adapters import torch_view
from tilery.sparse.replays import replay


def application_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the wrapper for torch.func's transforms, under which no tensor is plain."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


class _ScatterSum(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], src: Tensor, index: Tensor) -> Any:
        ctx.save_for_backward(index)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        if not torch.is_grad_enabled() and (rows := replay(launches.gathers, None, gradient, index)) is not None:
            return None, rows, None
        if torch.is_grad_enabled() or not are_plain(gradient, index):
            rows = torch_ops.gather_rows(gradient.reshape(1, gradient.shape[0], -1), index[None], False)
            return None, rows.view(-1, *gradient.shape[1:]), None
        return None, launches.gather(gradient.contiguous(), index), None


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], graph: Csr, x: Tensor, weights: Tensor | None, reduce: str) -> Any:
        needs = ctx.needs_input_grad
        callers_own = (graph.ptr, graph.indices) if graph.row_ids is None else ()  # autograd notices a change to them
        ctx.save_for_backward(x if needs[3] else None, weights, *callers_own)
        ctx.graph, ctx.reduce = graph, reduce
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        graph, (x, weights, *_), needs = ctx.graph, ctx.saved_tensors, ctx.needs_input_grad
        if ctx.reduce == "mean":
            gradient = gradient / torch.from_numpy(np.maximum(graph.degrees, 1).reshape(-1, *[1] * (gradient.ndim - 1)))
        gradient = gradient.contiguous()
        for_x = _transposed_sum(graph, gradient, weights) if needs[2] else None
        return None, None, for_x, _dots(graph, x, gradient, weights.shape) if needs[3] else None, None


class _Dots(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, graph: Csr, x: Tensor, y: Tensor, shape: tuple[int, ...]) -> Any:
        ctx.save_for_backward(x, y)
        ctx.graph = graph
        return torch_view(graph.dots(x, y, shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        graph, (x, y), needs = ctx.graph, ctx.saved_tensors, ctx.needs_input_grad
        for_x = _transposed_sum(graph, y, gradient) if needs[1] else None
        return None, for_x, _sum(graph, x, gradient) if needs[2] else None, None


class _PassMessages(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, edge_index: Tensor, x: Tensor, receivers: int, ends: tuple[int, int]) -> Any:
        ctx.save_for_backward(edge_index)
        ctx.senders, ctx.ends = x.shape[0], ends
        return torch.from_numpy(small_graphs.pass_messages(edge_index, x, receivers, ends))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (edge_index,), (sending, divided) = ctx.saved_tensors, ctx.ends
        if are_plain(gradient):
            reversal = edge_index, gradient.contiguous(), ctx.senders, (1 - sending, divided)
            if torch.is_grad_enabled():
                return None, pass_messages(*reversal), None, None
            return None, torch.from_numpy(small_graphs.pass_messages(*reversal)), None, None
        messages = torch_ops.gather_rows(gradient[None], edge_index[1 - sending][None], False)
        if divided >= 0:
            messages = messages / edge_index[divided].bincount()[edge_index[divided], None]
        sums = torch_ops.scatter_rows(messages, edge_index[sending][None], ctx.senders, "sum", "zero", False)[0]
        return None, sums[0], None, None


scatter_sum, as_product, dots, pass_messages = map(application_of, (_ScatterSum, _Product, _Dots, _PassMessages))


def product(graph: Csr, x: Tensor, weights: Tensor | None, reduce: str) -> Any:
    return as_product([launches.product(graph, x, weights, reduce)], graph, x, weights, reduce)


def _transposed_sum(graph: Csr, y: Tensor, weights: Tensor | None) -> Any:
    if not torch.is_grad_enabled() and are_plain(y, weights):
        return launches.transposed_sum(graph, y, weights)
    return _sum(graph.transposed, y, weights)


def _sum(graph: Csr, x: Tensor, weights: Tensor | None) -> Any:
    if are_plain(x, weights):
        return (product if torch.is_grad_enabled() else launches.product)(graph, x, weights, "sum")
    ptr, indices, factors = torch.as_tensor(graph.ptr)[None], torch.as_tensor(graph.indices), None
    if weights is not None:
        factors = (weights if graph.edge_ids is None else weights[graph.edge_ids]).reshape(
            1, graph.edges, weights.shape[1:].numel()
        )
    elif graph.weights is not None:
        factors = torch_view(graph.weights).view(1, -1, 1)
    how = "copy_lhs" if factors is None else "mul", "sum", "zero", False, None, None, None
    stored = torch_ops.reduce_segments(ptr, indices, x.reshape(graph.sources, -1), factors, *how)[0][0]
    in_order = stored if graph.row_ids is None else stored[torch.from_numpy(graph.row_ids.argsort())]
    return in_order.reshape(graph.rows, *x.shape[1:])


def _dots(graph: Csr, x: Tensor, y: Tensor, shape: torch.Size) -> Any:
    if are_plain(x, y):
        return dots(graph, x, y, shape)
    sources, targets = torch.as_tensor(graph.indices), torch.from_numpy(graph.targets)
    stored = torch_ops.edge_dots(
        x.reshape(graph.sources, -1), sources, y.reshape(graph.rows, -1), targets, shape[1:].numel()
    )
    if graph.edge_ids is not None:
        places = torch.from_numpy(graph.edge_ids)[None]
        stored = torch_ops.scatter_rows(stored[None], places, graph.given_edges, "sum", "zero", False)[0]
    return stored.reshape(shape)
