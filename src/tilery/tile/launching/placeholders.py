"""What the function of a graph's operator sees in place of open sizes and of tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.graph.sizes import SizeArithmetic, formula_text
from tilery.ir.expressions import Expr, Size, plain
from tilery.support.errors import OpenSizeError
from tilery.tile.language.values import GlobalAddress


class RunTimeSize(SizeArithmetic):
    """An open size, as an operator's function sees it. A kernel can take it as an int, or be launched on that grid.

    Whatever needs its value raises, and the graph is then compiled for each set of sizes.
    """

    def __init__(self, formula: Expr) -> None:
        self.formula = formula

    @classmethod
    def of(cls, formula: Size) -> RunTimeSize | int:
        size = plain(formula)
        return size if isinstance(size, int) else RunTimeSize(size)

    def __eq__(self, other: object) -> Any:
        return self._apply("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return self._apply("ne", self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        raise OpenSizeError(f"it needs the size {self} as a number")

    def __repr__(self) -> str:
        return formula_text(self.formula)


def formula_of(size: RunTimeSize | int) -> Size:
    return size.formula if isinstance(size, RunTimeSize) else size


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for a tensor of a graph while an operator's launches are compiled."""

    address: GlobalAddress
    shape: tuple[Any, ...]
    """Each size is an int or a RunTimeSize."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.address.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return RunTimeSize.of(self.address.buffer.elements)
