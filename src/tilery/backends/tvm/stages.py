"""A kernel as TVM's tensor expressions: the staged operands, the operator itself, and its epilogue."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tilery.backends.tvm.expressions import constant, translated
from tilery.compute.definition import Axis, Compute, extents, inlining
from tilery.dtypes import INDEX, stored
from tilery.graph.kernel import Kernel
from tilery.ir.expressions import Buffer, Expr, Size, Var, static
from tilery.passes.portable import as_stored, reducing_numbers

MAIN, EPILOGUE = "main", "epilogue"


def operand_name(position: int) -> str:
    return f"operand{position}"


def prim_func(kernel: Kernel, staged: Sequence[int]) -> Any:
    """It takes the kernel's tensors and its output. Operands that are not `staged` are computed where they are read."""
    tensors = {
        buffer: te.placeholder(_sizes(buffer.shape), stored(buffer.dtype).name, f"tensor{place}")
        for place, buffer in enumerate(kernel.tensors)
    }
    inputs = list(tensors.values())
    for position in staged:
        operand, source = kernel.operands[position], kernel.sources[position]
        tensors[operand] = _stages(source, tensors, operand_name(position), f"{operand_name(position)}_finished")
    readers = {
        operand: source.element
        for operand, source in zip(kernel.operands, kernel.sources, strict=True)
        if operand not in tensors and source.reducer is None
    }
    result = _stages(kernel.compute.rewritten(inlining(readers)), tensors, MAIN, EPILOGUE)
    return te.create_prim_func([*inputs, result])


def _sizes(shape: Sequence[Size]) -> list[Any]:
    return [constant(static(size), INDEX) for size in shape]


def _stages(given: Compute, tensors: dict[Buffer, Any], name: str, epilogue_name: str) -> Any:
    """The result has a dimension for each parallel axis."""
    compute, axes = reducing_numbers(given), given.parallel_axes
    if compute.reducer is None:
        return _mapped(axes, compute.finished(compute.value), tensors, name)
    terms = {
        axis: te.reduce_axis(_sizes([0, axis.extent]), f"r{place}") for place, axis in enumerate(compute.reduction_axes)
    }
    reducer = _reducer(compute)

    def reduced(*indices: Any) -> Any:
        variables = dict(zip(axes, indices, strict=True)) | {axis: each.var for axis, each in terms.items()}
        return reducer(translated(compute.value, variables, tensors), list(terms.values()))

    total = te.compute(_sizes(extents(axes)), reduced, name)
    if compute.epilogue is compute.result:
        return total
    totals = Buffer("totals", compute.value.dtype, extents(axes))
    return _mapped(axes, compute.finished(totals[axes]), tensors | {totals: total}, epilogue_name)


def _mapped(axes: Sequence[Axis], value: Expr, tensors: dict[Buffer, Any], name: str) -> Any:
    def element(*indices: Any) -> Any:
        return translated(as_stored(value), dict(zip(axes, indices, strict=True)), tensors)

    return te.compute(_sizes(extents(axes)), element, name)


def _reducer(compute: Compute) -> Any:
    assert compute.reducer is not None
    dtype = compute.value.dtype
    partial, term = Var("partial", dtype), Var("term", dtype)
    step, start = compute.reducer.combine(partial, term), compute.reducer.identity(dtype)
    return tirx.comm_reducer(
        lambda left, right: translated(step, {partial: left, term: right}, {}, binds=False),
        lambda _: translated(start, {}, {}),
    )
