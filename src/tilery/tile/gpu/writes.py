"""Prints stores and atomic updates."""

from dataclasses import replace

from tilery.codegen.triton.syntax import Code, constant, infix, reinterpreted, shape_text, type_text, where, word_for
from tilery.ir import build, visit
from tilery.ir.expressions import Var, static
from tilery.support.dtypes import BOOL, FLOAT16, INT64, DType, integer_like
from tilery.tile.gpu.collectives import formula
from tilery.tile.gpu.elements import ElementPrinter
from tilery.tile.gpu.function import Function, spread
from tilery.tile.gpu.layout import held_axes, held_shape
from tilery.tile.program.steps import Write

_NATIVE = {"add": "add", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor", "exchange": "xchg"}


def write(function: Function, step: Write) -> Code | None:
    """Returns what an atomic write found, if the program wants that."""
    elements, condition = ElementPrinter(function, step.axes), step.inside & step.mask
    function.note_tile([static(axis.extent) for axis in step.axes], step.value.dtype.arithmetic.size)
    expected = step.value if step.expected is None else step.expected
    roots = *elements.split(step.offset), step.value, condition, *[expected] * (step.expected is not None)
    shared, varying, value, printed, *compared = elements.codes(*roots)
    mask = elements.access_mask(condition, printed, frozenset(elements.axes))
    if held_axes(step.axes[: step.scattered_axes]):
        last = _is_last(elements, step)
        mask = last if mask is None else infix("&", mask, last, BOOL)
    if mask is not None and (len(mask.text) > 40 or step.atomic):
        mask = function.lines.held(mask, "mask")
    if len(value.text) > 40 or not step.value.reads.isdisjoint(function.arrays):
        value = function.lines.held(value, "value")
    is_ordered = step.atomic is not None and function.is_synchronising
    if is_ordered and (function.accesses.written or function.accesses.read):  # it may signal that they are done
        function.barrier()
    function.order_accesses((), [step.buffer])
    address = elements.address(step.buffer, shared, spread(varying, elements.axes))
    masking = [] if mask is None else [f"mask={mask.text}"]
    if step.atomic is None:
        function.lines.add(f"tl.store({', '.join([address.text, value.text, *masking])})")
        return None
    if step.expected is None and _is_native(step.atomic, step.buffer.dtype):
        arguments = [address.text, value.text, *masking, *['sem="relaxed"'] * (not is_ordered)]
        found = Code(f"tl.atomic_{_NATIVE[step.atomic]}({', '.join(arguments)})", value.dtype, address.axes)
    else:
        offsets = infix("+", shared.to(INT64), varying, INT64)
        found = _by_compare_and_swap(
            elements, step, [offsets, value, *(compared or [value]), mask or constant(True, BOOL)]
        )
    if step.previous is None:
        function.lines.add(found.text)
    else:
        found = function.lines.named(found, "found")
    if is_ordered:
        function.barrier()
    return None if step.previous is None else found if mask is None else where(mask, found, constant(0, found.dtype))


def _is_native(atomic: str, dtype: DType) -> bool:
    """Triton's atomic maximum and minimum of floats go by their bits, and so may drop a NaN."""
    if dtype.is_float:
        return atomic == "add" and (dtype.size >= 4 or dtype is FLOAT16)
    return dtype.size >= 4 and atomic in _NATIVE


def _by_compare_and_swap(elements: ElementPrinter, step: Write, operands: list[Code]) -> Code:
    function, dtype = elements.function, step.buffer.dtype
    bits = integer_like(dtype, signed=False)
    parameters = [Var(name, bits) for name in ("present", "given", "expected")]
    present, given, expected = ((build.cast if dtype is BOOL else build.bitcast)(each, dtype) for each in parameters)
    updated = replace(step, value=given, expected=None if step.expected is None else expected).updated(present)
    combine = formula(function, "update", parameters, [(build.cast if dtype is BOOL else build.bitcast)(updated, bits)])
    shape = shape_text(held_shape(axis.extent for axis in elements.axes) or [1])
    operands[1:3] = [reinterpreted(each, bits) for each in operands[1:3]]
    texts = [
        each.text if each.axes.issuperset(elements.axes) and each.axes else f"tl.broadcast_to({each.text}, {shape})"
        for each in operands
    ]
    arguments = [function.values[step.buffer].text, *texts, combine, type_text(word_for(dtype))]
    found = Code(
        f"atomic_by_cas({', '.join(arguments)})" + ".item()" * (not elements.axes), bits, frozenset(elements.axes)
    )
    return found if step.previous is None else reinterpreted(found, dtype)


def _is_last(elements: ElementPrinter, step: Write) -> Code:
    """Threads store in no order, so of the elements that data sends to one place, all but the last are masked."""
    position = visit.substitution({axis: build.index(0) for axis in step.axes[step.scattered_axes :]})(step.offset)
    (keys, mask), own = elements.codes(position, step.mask), frozenset(held_axes(step.axes[: step.scattered_axes]))
    shape = shape_text(held_shape([axis.extent])[0] if axis in own else 1 for axis in elements.axes)
    counted = elements.access_mask(step.mask, mask, own) or mask
    return Code(f"is_last(tl.broadcast_to({keys.text}, {shape}), tl.broadcast_to({counted.text}, {shape}))", BOOL, own)
