"""Instruction selection for dot products of bytes, which are exact in every form, and of bfloat16 pairs.

Before:  dot4(a, b, c)
After:   vpdpbusd(a, b, c)                                         with VNNI
         c + pmaddwd(even bytes of each) + pmaddwd(odd bytes)      on other x86-64 CPUs

Before:  dot2(a, b, c)
After:   vdpbf16ps(a, b, c) or bfdot(a, b, c)

`pmaddubsw` takes fewer instructions, but it saturates: 255 × 127 twice does not fit its 16 bits. It is used only where
the unsigned bytes are masked to 4 bits.
"""

from tilery.ir import visit
from tilery.ir.build import bitcast, cast, const, op
from tilery.ir.compute.definition import Reducer, factors_in_words
from tilery.ir.expressions import Expr, Lanes, Op
from tilery.ir.semantics import LOW_NIBBLES
from tilery.ir.statements import Block
from tilery.support.dtypes import FLOAT32, INT32, UINT32
from tilery.support.target import Target

_EVEN_BYTES, _SIGN_BITS, _PAIR_OF_ONES = 0x00FF00FF, 0x80808080 - (1 << 32), 0x00010001


def select_dot_products(block: Block, target: Target | None) -> Block:
    """Without a target they become plain arithmetic."""

    def selected(node: Expr) -> Expr:
        if isinstance(node, Op) and node.name == "pair":
            low, high = (bitcast(half, UINT32) for half in node.operands)
            return bitcast(high | low >> 16, FLOAT32)
        if not isinstance(node, Op) or node.name not in ("dot2", "dot4"):
            return node
        a, b, total = node.operands
        fills_a_register = target is not None and 4 <= node.lanes <= target.integer_vector_bytes // 4
        if target is None or not fills_a_register or node.lanes.bit_count() > 1 or max(a.lanes, b.lanes) == 1:
            return by_arithmetic(a, b, total)
        if node.name == "dot4":
            return _by_instructions(a, b, total, target)
        instruction = target.bfloat16_dot_product
        return op(instruction, a, b, total) if instruction else by_arithmetic(a, b, total)

    return visit.rewrite_expressions(block, visit.Rewriter(selected))


def by_arithmetic(a: Expr, b: Expr, total: Expr) -> Expr:
    """The total plus a dot product of words, with no special instruction."""
    for left, right in factors_in_words(a, b):
        total = Reducer.SUM.combine(total, left * right)
    return total


def _by_instructions(a: Expr, b: Expr, total: Expr, target: Target) -> Expr:
    # These instructions take only vectors. The added zeros make one of a scalar, and LLVM drops them.
    vector_b = b if b.lanes > 1 else b + cast(Lanes(a.lanes), INT32) * 0
    match target.byte_dot_product:
        case "vnni":
            return op("vpdpbusd", a, b, total)
        case "i8mm":
            return op("usdot", a, b, total)
        case "dotprod":  # it takes signed bytes, so a is lowered by 128; all that meet this b share the correction
            return op("sdot", a ^ _SIGN_BITS, b, total - op("sdot", const(_SIGN_BITS, INT32), vector_b, 0))
        case "sse2" if "ssse3" in target.features and _has_only_nibbles(a):
            return total + op("pmaddwd", op("pmaddubsw", a, b), _PAIR_OF_ONES)
        case "sse2":
            even = op("pmaddwd", a & _EVEN_BYTES, op("psraw8", vector_b << 8))
            return total + even + op("pmaddwd", a >> 8 & _EVEN_BYTES, op("psraw8", vector_b))
    return by_arithmetic(a, b, total)


def _has_only_nibbles(word: Expr) -> bool:
    return isinstance(word, Op) and word.name == "and" and word.operands[1] is const(LOW_NIBBLES, INT32)
