"""Segment reductions and SpMM for a GPU, balanced on graphs with hubs.

A block reduces a few short rows side by side. A row of more than `PIECE` edges is cut at each multiple of that number,
its pieces get a block each, and a last launch joins them in order. So no block walks more than two pieces' edges, and
there are no atomics: the result is the same in every run.
"""

from typing import Any

from tilery import tile
from tilery.kernels.sparse.reducers import EXTREMES, combine, entry, finish, identity, table_of, vector_of
from tilery.support.dtypes import INT32, INT64, as_dtype
from tilery.tile import ConstExpr
from tilery.tile.gpu.layout import padded

PIECE = 256
_MOST_FEATURES = 128
_TILE = 1024
"""The messages' elements that a block has in flight."""


@tile.jit
def _messages(edges: Any, column: Any, chunk: Any, operands: Any) -> Any:
    """[row, edge, feature], for a tile of edges. One that is -1 loads nothing."""
    op, x, indices, rhs, wide = operands
    if op != "copy_rhs":
        sources = tile.gather(indices, [0], 0, edges, -1)
        left = tile.gather(x, [0, column], 0, sources, shape=[chunk]).to(wide)
        if op == "copy_lhs":
            return left
    heads, width = rhs.shape[1], rhs.shape[1] if x is None else x.shape[1]
    if heads in (1, width):
        right = tile.gather(
            rhs, [0, column * (heads > 1)], 0, edges, shape=[min(chunk, heads) if heads == 1 else chunk]
        ).to(wide)
    else:
        own_heads = tile.minimum((tile.arange(chunk) + column) // (width // heads), heads - 1)
        weights = tile.global_tensor(rhs.address, [rhs.shape[0] * heads])
        right = tile.gather(weights, [0], 0, edges[:, :, None] * heads + own_heads).to(wide)
    if op == "copy_rhs":
        return right
    return (
        left + right if op == "add" else left - right if op == "sub" else left * right if op == "mul" else left / right
    )


@tile.jit
def _folded(state: Any, reduce: Any) -> Any:
    """Joins the states along axis 1. Of equal extremes the one with the lowest position stays."""
    values, places = state
    if reduce not in EXTREMES:
        return values.sum(1).to(values.dtype), None
    best = values.max(1, keep_dims=True) if reduce == "max" else values.min(1, keep_dims=True)
    if places is not None:
        places = tile.where((values == best) | (values != values), places, places.dtype.highest).min(1)
    return best[:, 0], places


@tile.jit
def _reduced(first: Any, counts: Any, column: Any, shape: Any, operands: Any, reduce: Any, with_arg: Any) -> Any:
    """For tiles of each row's first edge and number of edges: its values, and perhaps the edges that gave them."""
    (_, depth, chunk), wide = shape, operands[-1]
    start = identity(wide, reduce)
    state = tile.full(shape, start, wide), tile.zeros(shape, INT32) if with_arg else None
    for step in range((int(counts.max()) + depth - 1) // depth):
        offsets = tile.arange(depth)[None, :] + tile.cast(step * depth, INT32)
        is_edge = offsets < counts[:, None]
        edges = tile.where(is_edge, first[:, None] + offsets, -1)
        messages = tile.where(is_edge[:, :, None], _messages(edges, column, chunk, operands), start)
        state = combine(state, messages, offsets[:, :, None], reduce)
    values, places = _folded(state, reduce)
    return values, first[:, None] + places if with_arg else None


@tile.jit
def _operands(ptrs: Any, indices: Any, x: Any, rhs: Any, batch: Any, sizes: Any, op: Any, wide: Any) -> Any:
    """One batch's pointers, and what `_messages` takes."""
    rows, edges, sources, stride, width, heads = sizes
    tensors = table_of(x, 0, sources, width), vector_of(indices, edges), table_of(rhs, batch, edges, heads)
    return tile.global_tensor(ptrs + batch * stride, [rows + 1]), (op, *tensors, wide)


@tile.jit
def finished(values: Any, counts: Any, reduce: Any, empty: Any, dtype: Any) -> Any:
    """`finish`, for a tile of counts."""
    return finish(values, counts if reduce in EXTREMES else counts.to(values.dtype), reduce, empty, dtype)


@tile.jit(portable=False)
def _short_rows(
    ptrs: Any, indices: Any, x: Any, rhs: Any, out: Any, args: Any,
    sizes: ConstExpr[Any], shape: ConstExpr[Any], options: ConstExpr[Any],
) -> None:  # fmt: skip
    (rows, edges, _, _, width, _), (height, _, chunk), (op, reduce, empty, wide) = sizes, shape, options
    column, row, batch = tile.block_idx(0) * chunk, tile.block_idx(1) * height, tile.block_idx(2)
    ptr, operands = _operands(ptrs, indices, x, rhs, batch, sizes, op, wide)
    first = tile.copy_in(ptr, [row], [height]).to(INT64)
    degrees = tile.copy_in(ptr, [row + 1], [height]).to(INT64) - first
    counts = tile.where(degrees <= PIECE, tile.maximum(degrees, 0), 0).to(INT32)
    values, places = _reduced(first, counts, column, shape, operands, reduce, args is not None)
    result = finished(values, counts[:, None], reduce, empty, out.dtype)
    tile.copy_out(result.to(out.dtype), table_of(out, batch, rows, width), [row, column])
    if args is not None:
        tile.copy_out(
            tile.where(counts[:, None] == 0, edges, places), table_of(args, batch, rows, width), [row, column]
        )


@tile.jit
def _row_of(ptr: Any, rows: Any, edge: Any) -> Any:
    """Binary search for the last row that starts at the edge or before it."""
    low, high = 0, rows - 1
    while low < high:
        middle = (low + high + 1) >> 1
        is_early = entry(ptr, middle) <= edge
        low, high = tile.where(is_early, middle, low), tile.where(is_early, high, middle - 1)
    return low


@tile.jit(portable=False)
def _pieces(
    ptrs: Any, indices: Any, x: Any, rhs: Any, owners: Any, pieces: Any, piece_args: Any,
    sizes: ConstExpr[Any], shape: ConstExpr[Any], options: ConstExpr[Any],
) -> None:  # fmt: skip
    """A piece starts at a multiple of `PIECE`, except a row's first, which also has the edges before that.

    It notes its row in `owners` if it is the first, and else -1.
    """
    (rows, _, _, _, width, _), (op, reduce, _, wide) = sizes, options
    column, piece, batch, count = tile.block_idx(0) * shape[-1], tile.block_idx(1), tile.block_idx(2), tile.block_num(1)
    ptr, operands = _operands(ptrs, indices, x, rhs, batch, sizes, op, wide)
    row = _row_of(ptr, rows, piece * PIECE)
    start, end = entry(ptr, row), entry(ptr, row + 1)
    is_piece = (end - start > PIECE) & (start <= piece * PIECE) & (piece * PIECE < end)
    is_first = start > (piece - 1) * PIECE
    tile.copy_out(tile.where(is_piece & is_first, row, -1), table_of(owners, batch, count, 1), [piece, 0])
    if not is_piece:
        return
    low = tile.where(is_first, start, piece * PIECE)
    first, counts = tile.full([1], low, INT64), tile.full([1], min(end, (piece + 1) * PIECE) - low, INT32)
    values, places = _reduced(first, counts, column, shape, operands, reduce, piece_args is not None)
    tile.copy_out(values, table_of(pieces, batch, count, width), [piece, column])
    if piece_args is not None:
        tile.copy_out(places, table_of(piece_args, batch, count, width), [piece, column])


@tile.jit(portable=False)
def _join(
    ptrs: Any, owners: Any, pieces: Any, piece_args: Any, out: Any, args: Any,
    sizes: ConstExpr[Any], shape: ConstExpr[Any], options: ConstExpr[Any],
) -> None:  # fmt: skip
    (rows, edges, _, stride, width, _), (_, depth, chunk), (_, reduce, empty, wide) = sizes, shape, options
    column, piece, batch, count = tile.block_idx(0) * chunk, tile.block_idx(1), tile.block_idx(2), tile.block_num(1)
    row = int(tile.copy_in(table_of(owners, batch, count, 1), [piece, 0]))
    if row < 0:
        return
    ptr, start = tile.global_tensor(ptrs + batch * stride, [rows + 1]), identity(wide, reduce)
    first, end = entry(ptr, row), entry(ptr, row + 1)
    last = (min(end, edges) + PIECE - 1) // PIECE
    state = tile.full(shape, start, wide), tile.full(shape, first, INT64) if args is not None else None
    for place in range(piece, last, depth):
        window = [place, column], [depth, chunk]
        remaining = [last - place, chunk]
        values = tile.copy_in(table_of(pieces, batch, count, width), *window, real_shape=remaining, pad_value=start)
        places = None if args is None else tile.copy_in(table_of(piece_args, batch, count, width), *window)[None]
        state = combine(state, values[None], places, reduce)
    values, places = _folded(state, reduce)
    result = finished(values, tile.full([1, 1], end - first, INT64), reduce, empty, out.dtype)
    tile.copy_out(result.to(out.dtype), table_of(out, batch, rows, width), [row, column])
    if args is not None:
        tile.copy_out(places, table_of(args, batch, rows, width), [row, column])


def launch(operands: Any, outputs: Any, scratch: Any, batches: Any, sizes: Any, options: Any) -> None:
    """`operands` are the pointers, the indices, x and rhs; `outputs` the values and the args; `scratch` the pieces'
    owners, values and args. `sizes` are the rows, edges, sources, the pointers' batch stride, the width and the heads.
    """
    (rows, edges, *_, width, _), wide = sizes, as_dtype(options[-1])
    chunk = min(padded(width), _MOST_FEATURES)
    elements = _TILE // (2 if outputs[1] is not None or wide.size == 8 else 1)
    depth, chunks, pieces = 4 if chunk >= 16 else 8, tile.ceildiv(width, chunk), tile.ceildiv(edges, PIECE)
    height, one_row = elements // chunk // depth, (1, min(elements // chunk, PIECE), chunk)
    _short_rows[chunks, tile.ceildiv(rows, height), batches](
        *operands, *outputs, sizes, (height, depth, chunk), options, num_warps=4
    )
    _pieces[chunks, pieces, batches](*operands, *scratch, sizes, one_row, options, num_warps=4)
    _join[chunks, pieces, batches](operands[0], *scratch, *outputs, sizes, one_row, options, num_warps=4)
