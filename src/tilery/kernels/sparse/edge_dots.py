"""The sampled dense-dense product (SDDMM): for each edge and head, the dot product of its two ends' features."""

from functools import lru_cache
from typing import Any

from tilery import tile
from tilery.arrays.memory import new_result
from tilery.ir.expressions import ceil_div
from tilery.kernels.sparse.arrays import as_batches, check_range, element_type
from tilery.kernels.sparse.reducers import entry, load_heads, prefetch_indexed, row_at, store_row, table_of, vector_of
from tilery.support.dtypes import Array
from tilery.support.errors import KernelError
from tilery.tile import ConstExpr
from tilery.tile.launching.warm import WarmLaunch

_BLOCK_ELEMENTS = 1 << 16


@tile.jit
def dots_kernel(
    x: Any,
    sources: Any,
    y: Any,
    targets: Any,
    edge_ids: Any,
    out: Any,
    source_count: int,
    target_count: int,
    edges: int,
    results: int,
    per_block: int,
    heads: ConstExpr[int],
    channels: ConstExpr[int],
) -> None:
    width, wide = heads * channels, x.dtype.arithmetic
    x, y = table_of(x, 0, source_count, width), table_of(y, 0, target_count, width)
    sources, targets, edge_ids = vector_of(sources, edges), vector_of(targets, edges), vector_of(edge_ids, edges)
    out, first = table_of(out, 0, results, heads), tile.block_idx() * per_block
    for edge in range(first, min(edges, first + per_block)):
        if entry(targets, edge) != target_count:
            prefetch_indexed(x, sources, edge, 0, min(width, 256))
            left = load_heads(x, entry(sources, edge), heads).to(wide)
            right = load_heads(y, entry(targets, edge), heads).to(wide)
            store_row((left * right).sum(1), out, row_at(edge_ids, edge), 0)


def edges_per_block(width: int) -> int:
    return max(1, _BLOCK_ELEMENTS // (width + 8))


@lru_cache(1024)
def _launch_for(dtypes: tuple[Any, ...], heads: int, channels: int) -> WarmLaunch:
    return WarmLaunch(dots_kernel, heads, channels)


def edge_dots(
    x: Any, sources: Any, y: Any, targets: Any, heads: int, edge_ids: Array | None = None, count: int = 0
) -> Array:
    """x[sources] · y[targets] for each head, as [edge, head]. A target of one past the last row gives 0.

    With `edge_ids`, those are the edges' places among `count` results. The operands may be plain torch tensors.
    """
    edges, (source_count, width) = sources.shape[0], x.shape
    out = new_result((edges if edge_ids is None else count, heads), element_type(x.dtype), zeroed=True)
    if edges and width:
        launch = _launch_for((x.dtype, sources.dtype, targets.dtype, edge_ids is None), heads, width // heads)
        per_block = edges_per_block(width)
        sizes = source_count, y.shape[0], edges, len(out), per_block
        try:
            launch(x, sources, y, targets, edge_ids, out, *sizes, ceil_div(edges, per_block))
        except KernelError:
            check_range("indices", as_batches(sources), source_count)
            raise
    return out
