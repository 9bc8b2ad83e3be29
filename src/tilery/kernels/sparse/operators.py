"""The sparse primitives as graph operators, which launch the same kernels inside a graph's own native call.

Their operands are those of the functions of the same names. On a CPU, a bad index fails a check that does not
name it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilery import tile
from tilery.graph.builder import Value, apply
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import dtype_of, shape_of, with_dtype
from tilery.graph.parallel_steps import Launches, ParallelStep
from tilery.graph.sizes import size_of
from tilery.graph.types import TensorType
from tilery.ir import build
from tilery.ir.expressions import Buffer
from tilery.ir.hints import estimate
from tilery.kernels.sparse import edge_dots, gpu_segments, gpu_steps, pointers, scatters, segments
from tilery.kernels.sparse.reducers import accumulator_dtype, chunk_of, fill, identity
from tilery.support.dtypes import INT32, INT64, LONG_SUM, DType, as_dtype
from tilery.support.target import CACHE_LINE, host
from tilery.tile import ConstExpr
from tilery.tile.launching.operators import TileOperator, has_results
from tilery.tile.launching.placeholders import RunTimeSize, formula_of

_FILLED_BLOCK = 1 << 15


class _SparseOperator(TileOperator):
    def __init__(
        self, name: str, attrs: dict[str, Any], output_type: Callable[..., Any], launcher: Callable[..., None],
        for_gpu: Callable[..., list[ParallelStep]], workspace: Callable[..., list[Buffer]] = lambda *_: [],
    ) -> None:  # fmt: skip
        """`for_gpu` takes the inputs and then the outputs."""
        super().__init__(
            name, attrs, output_type, [launcher], is_built_in=True,
            for_gpu=lambda inputs, outputs, _: for_gpu(*inputs, *outputs),
        )  # fmt: skip
        self._workspace = workspace

    def workspace(self, operands: Sequence[Buffer]) -> list[Buffer]:
        return self._workspace(*operands)


@tile.jit
def _fill_in_blocks(ptr: Any, size: int, value: ConstExpr[float]) -> None:
    first = tile.block_idx() * _FILLED_BLOCK
    fill(ptr + first, min(size - first, _FILLED_BLOCK), value)


def _fill(tensor: Any, value: float = 0) -> None:
    _fill_in_blocks[tile.ceildiv(tensor.size, _FILLED_BLOCK)](tensor, tensor.size, value)


def _likely(size: Any) -> int:
    return estimate(formula_of(size))


def _batch_stride(index: Any) -> Any:
    """An index of one batch serves all."""
    return 0 if isinstance(index.shape[0], int) and index.shape[0] == 1 else index.shape[1]


def _accumulator(values: Value, reduce: str, edges: Any, rows: Any, is_long: bool = False) -> DType:
    is_long = is_long or (isinstance(edges, int) and isinstance(rows, int) and edges > LONG_SUM * rows)
    return accumulator_dtype(dtype_of(values), reduce, is_long)


@register("scatter_rows")
def _scatter_rows(extents: Any, reduce: Any, empty: Any, with_arg: Any, dtype: Any) -> Operator:
    (count,), wide, has_counts = checks.extents(extents, 1), as_dtype(dtype), reduce not in ("sum", "mul")

    def output_type(src: Any, index: Any) -> tuple[TensorType, ...]:
        shape = src.shape[0], count, src.shape[2]
        return TensorType(shape, wide.name), TensorType(shape if with_arg else (0,), "int64")

    def workspace(src: Buffer, index: Buffer) -> list[Buffer]:
        queues = Buffer("queues", INT32, (src.shape[0] * host().threads * scatters.QUEUE,))
        return [queues, *[Buffer("counts", INT64, (src.shape[0] * size_of(count),))] * has_counts]

    def launch(src: Any, index: Any, totals: Any, arg: Any, queues: Any, counts: Any = None) -> None:
        (batches, edges, width), rows, arg = src.shape, totals.shape[1], arg if with_arg else None
        start, chunk, owners = identity(wide, reduce), chunk_of(int(width)), 1
        if width * wide.size >= CACHE_LINE and _likely(src.size) >= scatters.MIN_PARALLEL_ELEMENTS:
            owners = scatters.owner_count(host().threads, _likely(batches))
        _fill(totals, start)
        if has_counts:
            _fill(counts)
        exceeds_cache = _likely(totals.size) * wide.size > host().l2_bytes
        scatters.scatter_kernel[batches * owners](
            src, index, totals, arg, counts, queues, rows, edges, _batch_stride(index), owners, exceeds_cache, True,
            width, chunk, reduce, start,
        )  # fmt: skip
        if has_counts:
            per_block = scatters.rows_per_block(width)
            blocks = tile.ceildiv(counts.size, per_block)
            scatters.finish_kernel[blocks](
                totals, counts, arg, counts.size, edges, per_block, width, chunk, reduce, empty
            )

    def for_gpu(src: Buffer, index: Buffer, totals: Buffer, arg: Buffer) -> list[ParallelStep]:
        return gpu_steps.scatter_rows(src, index, totals, arg if with_arg else None, reduce, empty)

    attrs = {"extents": (count,), "reduce": reduce, "empty": empty, "with_arg": with_arg, "dtype": wide.name}
    return _SparseOperator("scatter_rows", attrs, output_type, launch, for_gpu, workspace)


def scatter_rows(
    src: Value, index: Value, rows: Any, reduce: str, empty: str, with_arg: bool, *, is_long: bool = False
) -> tuple[Value, Value]:
    """`is_long` says that the rows have very many edges, where the sizes do not show that."""
    wide = _accumulator(src, reduce, shape_of(src)[1], rows, is_long)
    attrs = {"extents": [rows], "reduce": reduce, "empty": empty, "with_arg": with_arg, "dtype": wide.name}
    totals, arg = apply("scatter_rows", [src, index], attrs)
    return with_dtype(totals, dtype_of(src)), arg


@register("gather_rows")
def _gather_rows(pads: Any) -> Operator:
    def launch(src: Any, index: Any, out: Any) -> None:
        (batches, rows, width), edges = src.shape, index.shape[1]
        per_block = scatters.rows_per_block(int(width))
        scatters.gather_kernel[batches * tile.ceildiv(edges, per_block)](
            src, index, out, rows, edges, _batch_stride(index), per_block, rows + int(pads), width, chunk_of(width)
        )

    def output_type(src: Any, index: Any) -> TensorType:
        return TensorType((src.shape[0], index.shape[1], src.shape[2]), src.dtype)

    return _SparseOperator(
        "gather_rows", {"pads": pads}, output_type, launch, partial(gpu_steps.gather_rows, pads=pads)
    )


@register("reduce_segments")
def _reduce_segments(op: Any, reduce: Any, empty: Any, with_arg: Any, dtype: Any) -> Operator:
    wide = as_dtype(dtype)

    def roles(operands: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
        """The pointers, the indices, x and rhs, with None for those that the op does not take."""
        ptr, *rest = operands
        return (ptr, None, None, *rest) if op == "copy_rhs" else (ptr, *rest, None)[:4]  # type: ignore[return-value]

    def sizes(ptr: Any, indices: Any, x: Any, rhs: Any) -> tuple[Any, Any, Any, Any]:
        """The batches, rows, edges and width."""
        batches, edges = rhs.shape[:2] if x is None else (1, indices.shape[0])
        return batches, ptr.shape[1] - 1, edges, (rhs if x is None else x).shape[-1]

    def output_type(*types: TensorType) -> tuple[TensorType, ...]:
        batches, rows, _, width = sizes(*roles(types))
        shape = batches, rows, width
        return TensorType(shape, types[-1].dtype), TensorType(shape if with_arg else (0,), "int64")

    def workspace(*operands: Buffer) -> list[Buffer]:
        batches, rows, edges, width = sizes(*roles(operands))
        slots = 2 * batches * segments.open_partition(edges + rows, estimate(width))[0]
        pieces = [Buffer("pieces", each, (slots * width,)) for each in (wide, *[INT64] * with_arg)]
        return [Buffer("piece_rows", INT64, (slots,)), *pieces]

    def launch(*tensors: Any) -> None:
        tensors = tensors if with_arg else (*tensors, None)
        *operands, out, arg, owners, pieces, piece_args = tensors
        ptr, indices, x, rhs = given = roles(operands)
        (batches, rows, edges, width), arg, stride = sizes(*given), arg if with_arg else None, _batch_stride(ptr)
        sources, heads = 0 if x is None else x.shape[0], 0 if rhs is None else int(rhs.shape[-1])
        parts, share = map(RunTimeSize.of, segments.open_partition(formula_of(edges + rows), int(width)))
        chunk = segments.accumulator_chunk(width, heads)
        exceeds_cache = _likely(sources) > segments.cached_sources(width, as_dtype(out.dtype))
        _fill(owners)
        segments.reduce_kernel[batches * parts](
            ptr, None, indices, x, rhs, out, arg, owners, pieces, piece_args, rows, edges, sources, stride, parts,
            share, exceeds_cache, width, chunk, heads, op, reduce, empty, identity(wide, reduce), False,
        )  # fmt: skip
        segments.join_kernel[batches * parts](
            ptr, None, out, arg, owners, pieces, piece_args, rows, stride, owners.size, width, chunk, reduce
        )

    def launch_on_gpu(*tensors: Any) -> None:
        *operands, out, arg, owners, pieces, piece_args = tensors
        ptr, _, x, rhs = given = roles(operands)
        batches, rows, edges, width = sizes(*given)
        shape = (
            rows,
            edges,
            0 if x is None else x.shape[0],
            _batch_stride(ptr),
            int(width),
            0 if rhs is None else int(rhs.shape[-1]),
        )
        outputs, scratch = (out, arg if with_arg else None), (owners, pieces, piece_args if with_arg else None)
        gpu_segments.launch(given, outputs, scratch, batches, shape, (op, reduce, empty, wide))

    def for_gpu(*tensors: Buffer) -> list[ParallelStep]:
        *operands, out, arg = tensors
        ptr, indices, x, _ = given = roles(operands)
        batches, _, edges, width = sizes(*given)
        steps: list[ParallelStep] = [gpu_steps.in_range("indptr", ptr, edges + 1, must_ascend=True)]
        if x is not None:
            steps.append(gpu_steps.sources_in_range(indices, ptr, x.shape[0]))
        count = batches * build.ceildiv(edges, gpu_segments.PIECE)
        shapes = ("owners", INT64, 1), ("pieces", wide, width), ("piece_args", INT64, width * with_arg)
        scratch = [Buffer(name, dtype, (count * size,)) for name, dtype, size in shapes]
        return [*steps, Launches(launch_on_gpu, operands, [out, arg, *scratch], when=has_results([out]))]

    attrs = {"op": op, "reduce": reduce, "empty": empty, "with_arg": with_arg, "dtype": wide.name}
    return _SparseOperator("reduce_segments", attrs, output_type, launch, for_gpu, workspace)


def reduce_segments(
    ptr: Value, indices: Any, x: Any, rhs: Any, op: str, reduce: str, empty: str, with_arg: bool
) -> tuple[Value, Value]:
    operands = [each for each in (ptr, indices, x, rhs) if each is not None]
    edges = shape_of(rhs)[1] if x is None else shape_of(indices)[0]
    wide = _accumulator(operands[-1], reduce, edges, shape_of(ptr)[1] - 1)
    attrs = {"op": op, "reduce": reduce, "empty": empty, "with_arg": with_arg, "dtype": wide.name}
    return apply("reduce_segments", operands, attrs)  # type: ignore[return-value]


@register("edge_dots")
def _edge_dots(heads: Any) -> Operator:
    def launch(x: Any, sources: Any, y: Any, targets: Any, out: Any) -> None:
        (edges,), (source_count, width) = sources.shape, x.shape
        _fill(out)
        if int(width):
            per_block = edge_dots.edges_per_block(width)
            edge_dots.dots_kernel[tile.ceildiv(edges, per_block)](
                x,
                sources,
                y,
                targets,
                None,
                out,
                source_count,
                y.shape[0],
                edges,
                edges,
                per_block,
                heads,
                width // heads,
            )

    def output_type(x: Any, sources: Any, y: Any, targets: Any) -> TensorType:
        return TensorType((sources.shape[0], heads), x.dtype)

    return _SparseOperator(
        "edge_dots", {"heads": checks.integer(heads, "heads", 0)}, output_type, launch, gpu_steps.edge_dots
    )


@register("expand_pointers")
def _expand_pointers(extents: Any) -> Operator:
    (edges,) = checks.extents(extents, 1)

    def launch(ptr: Any, index: Any) -> None:
        pointers.expand_kernel[ptr.shape[0]](ptr, index, ptr.shape[1] - 1, index.shape[1])

    attrs = {"extents": (edges,)}
    return _SparseOperator(
        "expand_pointers",
        attrs,
        lambda ptr: TensorType((ptr.shape[0], edges), "int64"),
        launch,
        gpu_steps.expand_pointers,
    )


@register("compress_indices")
def _compress_indices(extents: Any) -> Operator:
    (count,) = checks.extents(extents, 1)

    def launch(index: Any, ptr: Any) -> None:
        _fill(ptr)
        pointers.compress_kernel[ptr.shape[0]](index, ptr, ptr.shape[1] - 1, index.shape[1])

    attrs = {"extents": (count,)}
    return _SparseOperator(
        "compress_indices",
        attrs,
        lambda index: TensorType((index.shape[0], count), "int64"),
        launch,
        gpu_steps.compress_indices,
    )


@register("sort_edges")
def _sort_edges(extents: Any) -> Operator:
    (count,) = checks.extents(extents, 1)

    def launch(index: Any, ptr: Any, order: Any) -> None:
        _fill(ptr)
        pointers.sort_kernel[1](index, ptr, order, ptr.size - 1, index.size)

    def output_type(index: Any) -> tuple[TensorType, ...]:
        return TensorType((count,), "int64"), TensorType(index.shape, "int64")

    return _SparseOperator("sort_edges", {"extents": (count,)}, output_type, launch, gpu_steps.sort_edges)
