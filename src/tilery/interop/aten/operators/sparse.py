"""The custom operators that `tilery.scatter` and `tilery.gnn` are traced as."""

from typing import Any

from tilery.graph.builder import apply
from tilery.interop.aten.table import Call, operator
from tilery.kernels.sparse import operators

operator("tilery::add")(lambda call, first, second: first + second)
operator("tilery::scatter_rows")(lambda call, *given: operators.scatter_rows(*given))
operator("tilery::reduce_segments")(lambda call, *given: operators.reduce_segments(*given[:8]))
operator("tilery::gather_rows")(lambda call, src, index, pads: apply("gather_rows", [src, index], {"pads": pads}))
operator("tilery::edge_dots")(lambda call, *given: apply("edge_dots", given[:4], {"heads": given[4]}))
operator("tilery::expand_pointers")(lambda call, ptr, edges: apply("expand_pointers", [ptr], {"extents": [edges]}))


@operator("tilery::compress_indices")
def _compress_indices(call: Call, index: Any, rows: Any) -> Any:
    return apply("compress_indices", [index], {"extents": [rows + 1]})


@operator("tilery::sort_edges")
def _sort_edges(call: Call, index: Any, rows: Any) -> Any:
    return apply("sort_edges", [index], {"extents": [rows + 1]})
