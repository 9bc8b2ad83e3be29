"""Finds the float32 tensors that hold only float16 or bfloat16 values, so that their products can use tensor cores.

Before:  wide = float32(half) transposed;  sum(wide[i, k] * float32(w[k, j]))
After:   sum(float32(float16(wide[i, k])) * float32(w[k, j]))

An importer widens a product's operands so that it rounds once, and fusion may then have to store one.
"""

from dataclasses import replace

from tilery.backends.triton.tilings import before_widening
from tilery.ir import build
from tilery.ir.compute.definition import Compute, Reducer
from tilery.ir.expressions import Buffer, Expr, Load, Op
from tilery.support.dtypes import FLOAT32, DType


class WidenedTensors:
    def __init__(self) -> None:
        self._origins: dict[Buffer, DType] = {}

    def note(self, output: Buffer, compute: Compute) -> None:
        """Each kernel comes before those that read it."""
        is_candidate = compute.reducer is None and output.dtype is FLOAT32
        if is_candidate and (origin := self._origin(compute.finished(compute.value))) is not None:
            self._origins[output] = origin

    def narrowed(self, compute: Compute) -> Compute:
        value = compute.value
        if compute.reducer is not Reducer.SUM or not isinstance(value, Op) or value.name != "mul":
            return compute
        left, right = map(self._origin, value.operands)
        if left is None or left is not right or value.dtype is not FLOAT32:
            return compute
        narrow = [build.cast(before_widening(each), left) for each in value.operands]
        return replace(compute, value=build.cast(narrow[0], FLOAT32) * build.cast(narrow[1], FLOAT32))

    def _origin(self, value: Expr) -> DType | None:
        inner = before_widening(value)
        if inner.dtype.is_narrow_float:
            return inner.dtype
        if isinstance(inner, Op) and inner.name == "select" and inner.operands[2] is build.const(0, inner.dtype):
            return self._origin(inner.operands[1])
        return self._origins.get(inner.buffer) if isinstance(inner, Load) and inner.dtype is value.dtype else None
