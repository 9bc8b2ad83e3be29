"""Expands conversions of float16 and bfloat16 into integer arithmetic, so that no helper library is needed.

Before:  float32(x)                          with x a bfloat16
After:   bits_as_float32(uint32(bits_as_uint16(x)) << 16)
"""

from tilery.ir import visit
from tilery.ir.build import bitcast, cast, const, op, select
from tilery.ir.expressions import Expr, Op
from tilery.ir.statements import Block
from tilery.support.dtypes import BFLOAT16, FLOAT32, FLOAT64, UINT16, UINT32

_REBIAS = (127 - 15) << 23
_INFINITY = 0x7F800000


def expand_narrow_floats(block: Block, native_float16: bool) -> Block:
    def expand(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.name != "cast":
            return node
        (value,) = node.operands
        if value.dtype is BFLOAT16:
            return bitcast(cast(bitcast(value, UINT16), UINT32) << 16, FLOAT32)
        if value.dtype.is_narrow_float:
            return node if native_float16 else _from_float16(value)
        if not node.dtype.is_narrow_float:
            return node
        if value.dtype is FLOAT64:
            value = round_to_odd(value)
        if node.dtype is BFLOAT16:
            return bitcast(cast(_bfloat16_bits(value), UINT16), BFLOAT16)
        return cast(value, node.dtype) if native_float16 else bitcast(cast(_float16_bits(value), UINT16), node.dtype)

    return visit.rewrite_expressions(block, visit.Rewriter(expand))


def round_to_odd(value: Expr) -> Expr:
    """float64 to float32 with a sticky last bit, which keeps a second rounding from making a double-rounding error."""
    nearest = cast(value, FLOAT32)
    back = cast(nearest, FLOAT64)
    truncated = bitcast(nearest, UINT32) - cast(op("abs", back) > op("abs", value), UINT32)
    return bitcast(truncated | cast((back < value) | (back > value), UINT32), FLOAT32)


def _drop_bits(bits: Expr, count: int) -> Expr:
    """Shifts right, rounding to nearest even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _bfloat16_bits(value: Expr) -> Expr:
    bits = bitcast(value, UINT32)
    return select(op("ne", value, value), (bits >> 16) | 0x40, _drop_bits(bits, 16))


def _float16_bits(value: Expr) -> Expr:
    magnitude = op("abs", value)
    bits = bitcast(magnitude, UINT32)
    # Next to 0.5, float32 values are as far apart as float16's subnormals, so the addition rounds to one.
    subnormal = bitcast(magnitude + 0.5, UINT32) - bitcast(const(0.5, FLOAT32), UINT32)
    finite = select(magnitude < 2.0**-14, subnormal, _drop_bits(bits - _REBIAS, 13))
    special = select(bits > _INFINITY, const(0x7E00, UINT32), 0x7C00)
    return select(magnitude < 65536.0, finite, special) | ((bitcast(value, UINT32) >> 16) & 0x8000)


def _from_float16(value: Expr) -> Expr:
    bits = cast(bitcast(value, UINT16), UINT32)
    magnitude = bits & 0x7FFF
    subnormal = bitcast(cast(magnitude, FLOAT32) * 2.0**-24, UINT32)
    normal = select(magnitude < 0x7C00, (magnitude << 13) + _REBIAS, (magnitude << 13) | _INFINITY)
    return bitcast(select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), FLOAT32)
