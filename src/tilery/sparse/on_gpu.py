"""The sparse primitives on tensors that are on a GPU. Each call runs a small graph, compiled once for all sizes.

The functions take what the custom operators of the same names do. A bad index raises at the next synchronisation.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from tilery.backends.compiling import compile
from tilery.graph import builder
from tilery.graph.builder import apply
from tilery.graph.sizes import OpenSize
from tilery.kernels.sparse import operators
from tilery.kernels.sparse.arrays import element_type
from tilery.runtime.gpu.spans import check_plain
from tilery.support.dtypes import LONG_SUM
from tilery.support.errors import ArgumentError

_LIKELY = 1 << 20
"""The hint for the numbers of rows and edges."""
_MAX_KNOWN_SHAPES = 64

Pattern = tuple[int | str, ...] | None
"""An operand's shape, with a name for each size that is left open. None for one that is absent."""


class _Primitive:
    def __init__(self, build: Callable[..., Any], device: Any, types: Sequence[Any], options: Sequence[Any]) -> None:
        with builder.graph(build.__name__.strip("_")) as built:
            built.has_exact_sizes = False
            inputs = [each and builder.tensor(*each) for each in types]
            results = build(*inputs, *options)
            builder.outputs(*(results if isinstance(results, tuple) else [results]))
        hints = {name: 2 if name == "batches" else _LIKELY for name in built.graph.symbols}
        self._module: Any = compile(built.graph, backend="triton", device=device, tuned=False, hints=hints)
        self._calls: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tensors: Sequence[Any]) -> Any:
        if (call := self._calls.get(shapes := tuple([each.shape for each in tensors]))) is None:
            if len(self._calls) >= _MAX_KNOWN_SHAPES:
                self._calls = {}
            call = self._calls[shapes] = self._module.executable_for(tensors)
        results = call.on_tensors(tensors)
        return results[0] if len(results) == 1 else tuple(results)


_primitive = lru_cache(512)(_Primitive)


def _run(build: Callable[..., Any], operands: Sequence[tuple[Any, Pattern]], *options: Any) -> Any:
    tensors = [tensor for tensor, _ in operands if tensor is not None]
    for each in tensors:
        check_plain(each, "each operand")
    if len(devices := {each.device for each in tensors}) > 1:
        raise ArgumentError(f"the tensors must be on one device, got {' and '.join(sorted(map(str, devices)))}")
    types = tuple(
        [None if tensor is None else (pattern, element_type(tensor.dtype).name) for tensor, pattern in operands]
    )
    return _primitive(build, tensors[0].device, types, options)([each.resolve_neg() for each in tensors])


def _batches(tensor: Any) -> int | str:
    return 1 if tensor is None or tensor.shape[0] == 1 else "batches"


def _carrier(like: Any, size: int) -> tuple[Any, Pattern]:
    """An empty tensor, which brings a size that no operand has."""
    return like.new_empty((size, 0)), ("count", 0)


_COUNT = OpenSize("count")


def add(first: Any, second: Any) -> Any:
    operands = [(each.reshape(-1), ("elements",)) for each in (first, second)]
    return _run(_add, operands).view(first.shape)


def _add(first: Any, second: Any) -> Any:
    return first + second


def scatter_rows(src: Any, index: Any, rows: int, reduce: str, empty: str, with_arg: bool) -> Any:
    operands = [
        (src, (_batches(src), "edges", src.shape[2])),
        (index, (_batches(index), "edges")),
        _carrier(index, rows),
    ]
    return _run(_scatter_rows, operands, reduce, empty, with_arg, src.shape[1] > LONG_SUM * rows)


def _scatter_rows(src: Any, index: Any, _: Any, reduce: str, empty: str, with_arg: bool, is_long: bool) -> Any:
    return operators.scatter_rows(src, index, _COUNT, reduce, empty, with_arg, is_long=is_long)


def gather_rows(src: Any, index: Any, pads: bool) -> Any:
    return _run(_gather_rows, [(src, (_batches(src), "rows", src.shape[2])), (index, (_batches(index), "edges"))], pads)


def _gather_rows(src: Any, index: Any, pads: bool) -> Any:
    return apply("gather_rows", [src, index], {"pads": pads})


def reduce_segments(
    ptr: Any, indices: Any, x: Any, rhs: Any, op: str, reduce: str, empty: str, with_arg: bool, *_: Any
) -> Any:
    operands = [
        (ptr, (_batches(ptr), "pointers")),
        (indices, ("edges",)),
        (x, None if x is None else ("sources", x.shape[1])),
        (rhs, None if rhs is None else (_batches(rhs), "edges", rhs.shape[2])),
    ]
    return _run(operators.reduce_segments, operands, op, reduce, empty, with_arg)


def edge_dots(x: Any, sources: Any, y: Any, targets: Any, heads: int) -> Any:
    operands = [
        (x, ("sources", x.shape[1])),
        (sources, ("edges",)),
        (y, ("targets", x.shape[1])),
        (targets, ("edges",)),
    ]
    return _run(_edge_dots, operands, heads)


def _edge_dots(*given: Any) -> Any:
    return apply("edge_dots", given[:4], {"heads": given[4]})


def expand_pointers(ptr: Any, edges: int) -> Any:
    return _run(_converted, [(ptr, (_batches(ptr), "pointers")), _carrier(ptr, edges)], "expand_pointers")


def compress_indices(index: Any, rows: int) -> Any:
    return _run(_converted, [(index, (_batches(index), "edges")), _carrier(index, rows + 1)], "compress_indices")


def sort_edges(index: Any, rows: int) -> Any:
    return _run(_converted, [(index, ("edges",)), _carrier(index, rows + 1)], "sort_edges")


def _converted(given: Any, _: Any, operator: str) -> Any:
    return apply(operator, [given], {"extents": [_COUNT]})
