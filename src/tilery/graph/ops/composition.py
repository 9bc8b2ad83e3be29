"""Helpers for composite operators: public functions that add several nodes, such as `argmax` or `resize`.

A composite chooses its nodes from its operands' ranks and dtypes, so it needs them to be known. Sizes may be symbols.
It must read every node that it adds, because a node that nothing reads becomes an output of the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from tilery.graph.builder import Value, apply, constant
from tilery.graph.host_operators import varies
from tilery.graph.node import Node
from tilery.graph.operator import Operator, make_operator
from tilery.graph.ops import checks
from tilery.graph.sizes import Dimension, open_sizes
from tilery.graph.types import buffer_for
from tilery.support.dtypes import FLOAT64, DType, as_dtype
from tilery.support.errors import GraphError, brief

MAX_GENERATED_ELEMENTS = 1 << 28
"""The largest constant that an operator computes from its attributes, while the graph is being built."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def composite(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the errors of a composite begin with its own name, whichever of its steps raises them."""
    prefix = f"{function.__name__}: "

    @wraps(function)
    def reporting(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except GraphError as error:
            error.args = (prefix + str(error).removeprefix(prefix),)
            raise error from None

    return reporting


def typed(x: Any) -> Value:
    """An operand as a value whose shape and dtype are known. An array becomes a constant."""
    if not isinstance(x, Node) and not hasattr(x, "__array__"):
        raise GraphError(f"expected a tensor or an array, got {brief(x)}")
    value: Any = x if isinstance(x, Node) else constant(x)
    if not value.type.is_known:
        raise GraphError("needs the shape and the dtype of its operands; give them to tensor(), with symbols as sizes")
    return value  # type: ignore[no-any-return]


def shape_of(x: Value) -> tuple[Any, ...]:
    """Each size is an int or an OpenSize."""
    assert x.shape is not None
    return x.shape


def dtype_of(x: Value) -> DType:
    return as_dtype(x.dtype)


def is_constant(x: Node) -> bool:
    """Whether it depends on no input of the graph and on no open size."""
    pending, seen = [x], {x}
    while pending:
        if varies(node := pending.pop()):
            return False
        pending += (fresh := set(node.sources) - seen)
        seen |= fresh
    return True


def axes_of(x: Value, axes: Any, what: str = "axis") -> list[int]:
    """One or more distinct axes of `x`, counted from the start."""
    return checks.positions(checks.integers(axes, what), buffer_for("x", x.type))


def axis_of(x: Value, axis: Any, what: str = "axis") -> int:
    return axes_of(x, checks.integer(axis, what))[0]


def with_shape(x: Value, shape: Sequence[Dimension]) -> Value:
    """Adds a reshape only if the shape changes."""
    return x if x.shape == tuple(shape) else apply("reshape", [x], {"shape": shape}, None)


def with_dtype(x: Value, dtype: DType) -> Value:
    """Adds a cast only if the dtype changes."""
    return x if x.dtype == dtype.name else apply("cast", [x], {"dtype": dtype.name}, None)


def widened(x: Value) -> Value:
    """A narrow float as float32, so that a calculation of several nodes rounds only once, at its end."""
    return with_dtype(x, dtype_of(x).arithmetic)


def as_float(x: Value) -> Value:
    return x if dtype_of(x).is_float else with_dtype(x, FLOAT64)


def along(vector: Value, axis: int, rank: int) -> Value:
    """Reshapes a vector so that it broadcasts along one axis of a tensor of that rank."""
    return with_shape(vector, [*shape_of(vector), *[1] * (rank - axis - 1)])


def named(result: Value, name: str | None, *operands: Value) -> Value:
    """A composite's result with the caller's name. It is always a new node: an operand is copied."""
    if any(result is operand for operand in operands):
        return apply("reshape", [result], {"shape": result.shape}, name)
    if not isinstance(name, str | None):
        raise GraphError(f"a name is a string, got {brief(name)}")
    result.name = result.name if name is None else name
    return result


class LookupTable(Operator):
    """A tensor that depends only on sizes, such as the source index of each pixel of a resized image.

    The sizes are its `extents` attribute. It is never fused, so it is computed once and not on every call.
    """

    is_fusion_barrier = True


def lookup_table(operator: str, attrs: Mapping[str, Any]) -> Value:
    """A `LookupTable` as a constant, or as a node while one of its sizes is open."""
    if any(open_sizes(attrs)):
        return apply(operator, [], attrs, None)
    table = make_operator(operator, attrs)
    if (size := buffer_for("table", table.forward_types([])[0]).size) > MAX_GENERATED_ELEMENTS:
        raise GraphError(f"it would need a table of {size:,} entries, and the limit is {MAX_GENERATED_ELEMENTS:,}")
    return constant(table.forward([])[0].numpy())
