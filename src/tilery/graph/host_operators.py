"""Host operators: those that Python runs, between compiled stages.

Most make a size or a branch of a tensor's data, which decides what code runs next and how much memory it needs.

    n = sizes_from(count)            the symbol n stands for the value of `count`, in the shapes of later nodes
    y = cond(flag, a, b)             only the nodes that the chosen operand needs are run
    k = nonce()                      a number that is new in each call, from which random numbers derive

A node depends on the host operators whose symbols it mentions, although they are not among its operands.
"""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tilery.graph.node import Node
from tilery.graph.opaque import only_a_type
from tilery.graph.operator import Operator, register
from tilery.graph.sizes import open_sizes, size_of
from tilery.graph.types import Tensor, as_shape, members_of
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Symbol, symbols_in
from tilery.support.dtypes import BOOL, MAX_ELEMENTS, UINT64, Array
from tilery.support.errors import ArgumentError, GraphError, brief
from tilery.support.keywords import formerly

Item = TypeVar("Item")


class HostOperator(Operator, ABC):
    """Its definition gives only types."""

    def __init__(self, name: str, symbols: Any, **attrs: Any) -> None:
        if not isinstance(symbols, tuple | list) or not all(isinstance(each, str) for each in symbols):
            raise GraphError(f"symbols must be a list of names, got {brief(symbols)}")
        self.new_symbols = tuple(str(as_shape([name])[0]) for name in symbols)
        super().__init__(name, {"symbols": self.new_symbols, **attrs}, self._define)

    @abstractmethod
    def _define(self, *inputs: Buffer) -> Compute | tuple[Compute, ...]: ...

    @abstractmethod
    def sizes_in(self, results: Sequence[Array]) -> dict[str, int]:
        """The values of its new symbols, given its results."""


@register("sizes_from")
class SizesFrom(HostOperator):
    """Makes a symbol of each element of a tensor of integers. Its result is that tensor."""

    def __init__(self, symbols: Any, about: Any) -> None:
        super().__init__("sizes_from", symbols, about=str(about))

    def _define(self, values: Buffer) -> Compute:  # type: ignore[override]
        if not values.dtype.is_integer or values.elements != len(self.new_symbols):
            raise GraphError(f"takes {len(self.new_symbols)} integers, got {values.dtype}{list(values.shape)}")
        return Compute.reading(values)

    def sizes_in(self, results: Sequence[Array]) -> dict[str, int]:
        values = results[0].ravel().tolist()
        if not all(0 <= value <= MAX_ELEMENTS for value in values):
            raise ArgumentError(f"{self.attrs['about']}: a size must be from 0 to 2**48, got {brief(values)}")
        return dict(zip(self.new_symbols, values, strict=True))


@register("cond")
class Conditional(HostOperator):
    """Its operands are a flag, the results if that is true, and as many if it is false.

    There is a symbol for each axis of each result, which is its size where the two branches differ.
    """

    def __init__(self, symbols: Any = ()) -> None:
        super().__init__("cond", symbols)

    @staticmethod
    def branch(operands: Sequence[Item], flag: bool) -> Sequence[Item]:
        count = len(operands) // 2
        return operands[1 : 1 + count] if flag else operands[1 + count :]

    def _define(self, *inputs: Buffer) -> tuple[Compute, ...]:
        if len(inputs) % 2 == 0 or inputs[0].dtype is not BOOL or inputs[0].elements != 1:
            raise GraphError("takes one bool, and then equally many tensors for each of its values")
        symbols, results = self.attrs["symbols"], []
        pairs = list(zip(self.branch(inputs, True), self.branch(inputs, False), strict=True))
        if any((a.dtype, len(a.shape)) != (b.dtype, len(b.shape)) for a, b in pairs):
            raise GraphError("the results of both branches must have the same dtypes and ranks")
        if len(symbols) != sum(len(a.shape) for a, _ in pairs):
            raise GraphError("needs a symbol for each axis of each result")
        names = iter(symbols)
        for a, b in pairs:
            triples = zip(a.shape, b.shape, names, strict=False)
            shape = [first if first == second else size_of(name) for first, second, name in triples]
            results.append(Compute.of(axes_over(shape), build.const(0, a.dtype)))
        return tuple(results)

    def sizes_in(self, results: Sequence[Array]) -> dict[str, int]:
        return dict(zip(self.new_symbols, (size for each in results for size in each.shape), strict=True))

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(map(Tensor, self.branch(inputs, bool(Tensor(inputs[0]).data[0]))))


@register("nonce")
class Nonce(HostOperator):
    """A uint64: random bits from the system, or else the number of calls before this one."""

    def __init__(self, is_random: Any, symbols: Any = ()) -> None:
        super().__init__("nonce", symbols, is_random=bool(is_random))
        self._interpreted_calls = itertools.count()

    def _define(self) -> Compute:  # type: ignore[override]
        return only_a_type((), UINT64)

    def sizes_in(self, results: Sequence[Array]) -> dict[str, int]:
        return {}

    def value_in(self, call: int) -> Array:
        return np.array(int.from_bytes(os.urandom(8), "big") if self.attrs["is_random"] else call, np.uint64)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [Tensor(self.value_in(next(self._interpreted_calls)))]


def symbols_of(node: Node) -> list[Symbol]:
    """The symbols in a node's type and attributes, but for those that only its body knows."""
    sizes = open_sizes([[each.shape for each in members_of(node.type)], node.operator.attrs])
    found = symbols_in(*(size.formula for size in sizes))
    return [symbol for symbol in found if symbol.name not in node.operator.local_symbols]


def varies(node: Node) -> bool:
    """Whether its value can differ between calls even if those of its operands do not."""
    return node.is_input or isinstance(node.operator, HostOperator) or bool(symbols_of(node))


class Demand:
    """Finds the nodes that have to run for others to have their values."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._places = {node: place for place, node in enumerate(nodes)}
        self._sources = {symbol: node for node in nodes for symbol in node.operator.new_symbols}

    def needed(self, wanted: Iterable[Node], done: Container[Node]) -> list[Node]:
        """In running order. Of a `cond` only the flag is needed, until it is known which branch is."""
        found: set[Node] = set()
        pending = list(wanted)
        while pending:
            if (node := pending.pop()) not in found and node not in done:
                found.add(node)
                pending += node.sources[:1] if isinstance(node.operator, Conditional) else node.sources
                if self._sources:
                    pending += [self._sources[each.name] for each in symbols_of(node) if each.name in self._sources]
        return sorted(found, key=self._places.__getitem__)
