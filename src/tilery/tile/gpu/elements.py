"""Prints an expression over a step's axes, with its loads from global memory and from tiles."""

from collections.abc import Mapping, Sequence

from tilery.codegen.triton.syntax import (
    Code,
    Precedence,
    axes_of,
    call,
    conjunction,
    constant,
    infix,
    reinterpreted,
    shape_text,
    type_text,
    where,
    word_for,
)
from tilery.codegen.triton.values import ValuePrinter
from tilery.ir import build, linear
from tilery.ir.compute.definition import Axis
from tilery.ir.expressions import TRUE, Buffer, Expr, Load, Op, Var, static
from tilery.support.dtypes import BOOL, INT8, INT64, integer_like
from tilery.tile.gpu.function import Function, spread, subscript
from tilery.tile.gpu.layout import aligned_axes, held_axes, held_position, held_shape, is_reshape


class ElementPrinter(ValuePrinter):
    def __init__(self, function: Function, axes: Sequence[Axis], known: Mapping[Expr, Code] | None = None) -> None:
        self.function, self.axes = function, held_axes(axes)
        super().__init__(function.lines, self._value_of, known)

    def _value_of(self, variable: Var) -> Code:
        if isinstance(variable, Axis):
            return self.function.lanes(variable, self.axes)
        return self.function.values[variable]

    def operands_of(self, node: Expr) -> Sequence[Expr]:
        load, fill = self._as_load(node)
        if load is None:
            return node.operands
        if load.buffer in self.function.arrays:
            return *self.split(load.offset), load.mask, fill
        is_whole = aligned_axes(load, self.axes) is not None or is_reshape(load, self.axes)
        return (load.mask,) if is_whole else (load.mask, held_position(load))

    def _as_load(self, node: Expr) -> tuple[Load | None, Expr]:
        """A load from global memory takes the scalar that a select would put where its mask is false."""
        if isinstance(node, Op) and node.name == "select":
            mask, load, fill = node.operands
            is_padded = isinstance(load, Load) and load.mask is mask and load.buffer in self.function.arrays
            if isinstance(load, Load) and is_padded and fill.reads.isdisjoint(self.axes):
                return load, fill
        return (node, build.const(0, node.dtype)) if isinstance(node, Load) else (None, node)

    def split(self, offset: Expr) -> tuple[Expr, Expr]:
        """The part of an offset that all elements share, and the rest. A loop usually changes only the first."""
        terms = linear.terms_of(offset)[0]
        varying = linear.combine(item for item in terms if not item[0].reads.isdisjoint(self.axes))
        return offset - varying, varying

    def load(self, node: Expr, operands: Sequence[Code]) -> Code | None:
        load, _ = self._as_load(node)
        if load is None:
            return None
        return (
            self._from_memory(load, *operands)
            if load.buffer in self.function.arrays
            else self._from_tile(load, *operands)
        )

    def address(self, array: Buffer, shared: Code, varying: Code) -> Code:
        total = Code(self.function.values[array].text, INT64)
        for part in (shared, varying):
            total = total if part.literal == "0" else infix("+", total, part, INT64)
        return total

    def access_mask(self, condition: Expr, printed: Code, varying: frozenset[Var]) -> Code | None:
        """The condition, and that the element is no padding and the block has not stopped. None if it always holds."""
        bounded = {
            each.operands[0]
            for each in build.conjuncts(condition)
            if isinstance(each, Op) and each.name == "lt" and isinstance(each.operands[0], Axis)
            if each.operands[1].high <= static(each.operands[0].extent)
        }
        padding = self.function.outside_padding((varying | printed.axes) - bounded, self.axes)
        running = [] if self.function.running is None else [self.function.running]
        return conjunction([*[printed] * (condition is not TRUE), *padding, *running])

    def _from_memory(self, load: Load, shared: Code, varying: Code, condition: Code, fill: Code) -> Code:
        address = self.address(load.buffer, shared, varying)
        mask, options = self.access_mask(load.mask, condition, address.axes), []
        if load.buffer in self.function.contended:
            return self._contended(load, address, mask, fill)
        if mask is not None:
            mask = self.lines.held(mask, "mask") if len(mask.text) > 40 else mask
            address = spread(address, self.axes) if mask.axes and not address.axes else address
            options += [
                f"mask={mask.text}",
                f"other={'0' if fill.text == constant(0, fill.dtype).text else fill.plain}",
            ]
        if self.function.is_synchronising and load.buffer in self.function.accesses.changing:
            options.append("volatile=True")
        axes = address.axes | (mask.axes if mask else frozenset())
        return Code(f"tl.load({', '.join([address.text, *options])})", load.dtype, axes)

    def _contended(self, load: Load, address: Code, mask: Code | None, fill: Code) -> Code:
        address, word = spread(address, self.axes) if mask and mask.axes else address, word_for(load.dtype)
        found = call("load_once", [address, mask or constant(True, BOOL)], word, type_text(word))
        value = reinterpreted(found.to(integer_like(load.dtype, signed=False)), load.dtype)
        return value if mask is None else where(mask, value, fill)

    def _from_tile(self, load: Load, condition: Code, position: Code | None = None) -> Code:
        tile, own = self.function.values[load.buffer], aligned_axes(load, self.axes)
        if position is not None:
            value = _picked(tile, position)
        elif own is None:
            shape = shape_text(held_shape(axis.extent for axis in self.axes))
            value = Code(f"tl.reshape({tile.text}, {shape})", tile.dtype, frozenset(self.axes))
        else:
            order = [own.index(axis) for axis in self.axes if axis in own]
            text = tile.text if order == sorted(order) else f"tl.permute({tile.text}, {shape_text(order)})"
            text = f"tl.trans({tile.text})" if order == [1, 0] else text
            value = Code(text + subscript(own, self.axes), tile.dtype, frozenset(own))
        return value if load.mask is TRUE else where(condition, value, constant(0, tile.dtype))


def _picked(tile: Code, position: Code) -> Code:
    source = tile.to(INT8) if tile.dtype is BOOL else tile
    if position.axes:
        text = f"pick({source.text}, {position.text})"
    else:
        text = f"pick({source.text}, tl.broadcast_to({position.text}, [1])).item()"
    picked = Code(text, source.dtype, axes_of([position]))
    return Code(f"{text} != 0", BOOL, picked.axes, Precedence.COMPARISON) if tile.dtype is BOOL else picked
