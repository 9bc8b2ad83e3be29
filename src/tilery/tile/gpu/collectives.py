"""Prints the steps that combine a tile's elements: reductions, products, scans and sorts."""

from collections.abc import Sequence

from tilery.codegen.triton.syntax import Code, Lines, call, conjunction, constant, shape_text, type_text, where
from tilery.codegen.triton.values import ValuePrinter, held_as
from tilery.graph.ops.ordering import sort_key
from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, Reducer, axes_over
from tilery.ir.expressions import Buffer, Const, Expr, Var, static
from tilery.support.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from tilery.tile.gpu.elements import ElementPrinter
from tilery.tile.gpu.function import Function, spread
from tilery.tile.gpu.layout import held_axes, held_shape, padded
from tilery.tile.program.steps import Argsort, Multiply, Scan

LEAST_DEPTHS = {FLOAT16: 16, BFLOAT16: 16, FLOAT32: 16, FLOAT64: 16, INT8: 32}
"""The dtypes that `tl.dot` takes, each with its fewest terms."""


def computed(function: Function, compute: Compute) -> Code:
    """The whole tile."""
    elements = ElementPrinter(function, compute.axes)
    function.note_tile([static(axis.extent) for axis in compute.axes], compute.value.dtype.size)
    if compute.reducer is None:
        return spread(elements.code(compute.finished(compute.value)), elements.axes)
    total = _reduced(function, elements.code(compute.value), compute.reducer, elements.axes)
    if compute.epilogue is compute.result:
        return total
    epilogue = ElementPrinter(function, compute.parallel_axes, {compute.result: function.lines.held(total, "total")})
    return spread(epilogue.code(compute.epilogue), epilogue.axes)


def _reduced(function: Function, terms: Code, reducer: Reducer, axes: Sequence[Axis]) -> Code:
    dtype, reduced = terms.dtype, [axis for axis in axes if axis.reduces]
    identity = reducer.identity(dtype)
    assert isinstance(identity, Const)
    if (inside := conjunction(function.outside_padding(reduced, axes))) is not None:
        terms = where(inside, terms, constant(identity.value, dtype))
    if dtype is BOOL:
        reducer = Reducer.MAX if reducer in (Reducer.SUM, Reducer.MAX) else Reducer.MIN
    total = spread(terms.to(FLOAT32 if dtype.is_float else INT32) if dtype.size < 4 else terms, axes)
    for axis in reversed(reduced):
        place, name = axes.index(axis), reducer.name.lower()
        if reducer is Reducer.SUM or (reducer is not Reducer.PRODUCT and not dtype.is_float):
            text = f"tl.{name}({total.text}, {place})"
        else:
            text = f"tl.reduce({total.text}, {place}, {'multiply' if reducer is Reducer.PRODUCT else f'{name}imum'})"
        total = Code(text, total.dtype, total.axes - {axis})
    return total.to(dtype)


def product(function: Function, step: Multiply) -> Code:
    (rows, depth), (_, columns), dtype = step.left.shape, step.right.shape, step.variable.dtype
    left, right = (_operand(function, tile, place) for tile, place in ((step.left, 1), (step.right, 0)))
    shape, total = [padded(rows), padded(columns)], None
    if step.addend is not None:
        axes = axes_over(step.variable.shape)
        addend = Compute.of(axes, build.cast(step.addend[axes[-len(step.addend.shape) :]], dtype))
        total = _as_matrix(computed(function, addend), step.variable.shape)
    if padded(depth) >= LEAST_DEPTHS.get(step.left.dtype, 1 << 62):
        options = [] if dtype is FLOAT32 else [f"out_dtype={type_text(dtype)}"]
        if step.left.dtype in (FLOAT32, FLOAT64):
            options.append(f'input_precision="{"tf32" if step.allows_tf32 and dtype is FLOAT32 else "ieee"}"')
        result = call("tl.dot", [left, right] if total is None else [left, right, total], dtype, *options)
    else:
        total = total or Code(f"tl.zeros({shape_text(shape)}, {type_text(dtype)})", dtype)
        result = call("dot_by_columns", [left, right, total], dtype, str(depth))
    held = held_shape(step.variable.shape)
    return result if held == shape else Code(f"tl.reshape({result.text}, {shape_text(held)})", dtype)


def _operand(function: Function, tile: Buffer, summed: int) -> Code:
    """With zeros in the padding of the axis that is summed."""
    axes, value = axes_over(tile.shape), function.values[tile]
    inside = (
        None if tile in function.zero_padded else conjunction(function.outside_padding([axes[summed]], held_axes(axes)))
    )
    return _as_matrix(value if inside is None else where(inside, value, constant(0, tile.dtype)), tile.shape)


def _as_matrix(value: Code, shape: Sequence[int | Expr]) -> Code:
    if 1 not in shape:
        return value
    whole = "tl.reshape" if held_shape(shape) else "tl.broadcast_to"
    return Code(f"{whole}({value.text}, {shape_text(map(padded, shape))})", value.dtype)


def formula(function: Function, name: str, parameters: Sequence[Var], results: Sequence[Expr]) -> str:
    """Prints a function of scalars, and returns its name."""
    lines = Lines(function.lines.names)
    given = {each: Code(lines.names.fresh(each.name), held_as(each)) for each in parameters}
    codes = ValuePrinter(lines, given.__getitem__).codes(*results)
    lines.add(f"return {', '.join(each.text for each in codes)}")
    function.formulas.append(lines.function(name := lines.names.fresh(name), [each.text for each in given.values()]))
    return name


def scanned(function: Function, step: Scan) -> list[Code]:
    """The padding follows the elements, so it changes none of them."""
    shape, sources = step.sources[0].shape, [function.values[each] for each in step.sources]
    if shape[step.axis] == 1:
        return sources
    place = len(held_shape(shape[: step.axis]))
    if step.combined == (step.earlier[0] + step.later[0],) and sources[0].dtype.size >= 4:
        return [call("tl.cumsum", sources, sources[0].dtype, str(place))]
    # Triton's function can capture nothing, so the kernel's scalars that it reads are scanned along.
    read = {each for result in step.combined for each in result.reads if isinstance(each, Var)}
    captured = sorted(read.difference(step.earlier, step.later), key=lambda each: each.serial)
    unused = [Var("unused", each.dtype, low=each.low, high=each.high) for each in captured]
    name = formula(function, "combine", [*step.earlier, *unused, *step.later, *captured], [*step.combined, *captured])
    sources += [spread(function.values[each].to(held_as(each)), held_axes(axes_over(shape))) for each in captured]
    given = sources[0].text if len(sources) == 1 else f"({', '.join(each.text for each in sources)})"
    results = [Code(function.lines.names.fresh("scanned"), each.dtype) for each in sources]
    function.lines.add(f"{', '.join(each.text for each in results)} = tl.associative_scan({given}, {place}, {name})")
    return results[: len(step.variables)]


def sorted_positions(function: Function, step: Argsort) -> Code:
    """The padding gets the largest key, and being last it also loses every tie."""
    axes, dtype = axes_over(step.source.shape), step.variable.dtype
    if (length := padded(axes[-1].extent)) == 1:
        return computed(function, Compute.of(axes, build.const(0, dtype)))
    held, keys = (
        held_axes(axes),
        computed(function, Compute.of(axes, sort_key(step.source[axes], descending=step.descending))),
    )
    if (inside := conjunction(function.outside_padding(axes[-1:], held))) is not None:
        keys = where(inside, keys, constant(keys.dtype.highest, keys.dtype))
    order = call(
        "argsort", [keys, function.lanes(axes[-1], held)], INT32, str(len(held) - 1), str(length.bit_length() - 1)
    )
    function.values[whole := Buffer("order", dtype, step.source.shape)] = function.lines.named(order.to(dtype), "order")
    leading = axes_over(step.variable.shape)
    return computed(function, Compute.of(leading, whole[leading]))
