"""The Triton functions that printed kernels call where Triton's own operation has another meaning, or there is none."""

import triton
import triton.language as tl


@triton.jit
def fail(
    status: tl.tensor, code: int,
    first: tl.tensor = 0, second: tl.tensor = 0, third: tl.tensor = 0, fourth: tl.tensor = 0,
) -> None:  # fmt: skip
    """Counts a failed check. The first one also leaves its code, and the values for its message."""
    if tl.atomic_add(status, 1) == 0:
        tl.store(status + 1, code)
        tl.store(status + 2, first)
        tl.store(status + 3, second)
        tl.store(status + 4, third)
        tl.store(status + 5, fourth)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor, unsigned: tl.constexpr) -> tl.tensor:
    """Rounds down, and gives 0 for a divisor of 0. `unsigned` is as wide as the operands.

    It divides the magnitudes, because Triton's analysis of `//` assumes that no operand is negative.
    """
    top, bottom = tl.abs(a).to(unsigned), tl.where(b == 0, 1, tl.abs(b)).to(unsigned)
    quotient = (top // bottom).to(a.dtype)
    rounded_down = 0 - quotient - (top % bottom != 0).to(a.dtype)
    return tl.where(b == 0, 0, tl.where((a < 0) != (b < 0), rounded_down, quotient))


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor, unsigned: tl.constexpr) -> tl.tensor:
    return tl.where(b == 0, 0, a - floor_div(a, b, unsigned) * b)


@triton.jit
def saturate(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts a float to an integer: towards zero, clamped to the integer's range, and 0 for NaN."""
    is_too_high = x >= (dtype.get_int_max_value() + 1) * 1.0
    inside = tl.where(is_too_high | (x != x), 0.0, tl.maximum(x, dtype.get_int_min_value() * 1.0))
    return tl.where(is_too_high, tl.full((), dtype.get_int_max_value(), dtype), inside.to(dtype))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return tl.where(x == float("-inf"), 0.0, 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476)))


@triton.jit
def pick(tile: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The tile's elements at row-major positions. One that is out of range wraps, so it stays in shared memory."""
    wanted = tl.reshape(positions.to(tl.int32) & (tile.numel - 1), [positions.numel])
    return tl.reshape(tl.gather(tl.reshape(tile, [tile.numel]), wanted, 0), positions.shape)


@triton.jit
def dot_by_columns(a: tl.tensor, b: tl.tensor, total: tl.tensor, depth: tl.constexpr) -> tl.tensor:
    """total + a @ b as a sum of outer products, for the dtypes and depths that `tl.dot` refuses."""
    terms = tl.arange(0, a.shape[1])
    for k in range(depth):
        column = tl.sum(tl.where(terms[None, :] == k, a.to(total.dtype), 0), 1)
        row = tl.sum(tl.where(terms[:, None] == k, b.to(total.dtype), 0), 0)
        total += column[:, None] * row[None, :]
    return total


@triton.jit
def argsort(keys: tl.tensor, lanes: tl.tensor, axis: tl.constexpr, levels: tl.constexpr) -> tl.tensor:
    """The positions that sort integers stably, by Batcher's bitonic network. `lanes` counts to 2**levels."""
    lanes = tl.broadcast_to(lanes, keys.shape)
    positions = lanes
    for level in range(1, levels + 1):
        for stage in range(level):
            partners = lanes ^ (1 << (level - 1 - stage))
            other_keys, other_positions = tl.gather(keys, partners, axis), tl.gather(positions, partners, axis)
            is_smaller = (keys < other_keys) | ((keys == other_keys) & (positions < other_positions))
            wants_smaller = (lanes < partners) == (((lanes >> level) & 1) == 0)
            keys = tl.where(is_smaller == wants_smaller, keys, other_keys)
            positions = tl.where(is_smaller == wants_smaller, positions, other_positions)
    return positions


@triton.jit
def is_last(keys: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where the mask holds, and no later element for which it holds has the same key."""
    flat, counts = tl.reshape(keys, [keys.numel]), tl.reshape(mask, [keys.numel]).to(tl.int32)
    lanes = tl.arange(0, keys.numel)
    repeats = tl.zeros([keys.numel], tl.int32)
    for start in range(0, keys.numel, 16):
        others = (start + tl.arange(0, 16)) % keys.numel
        is_repeat = (flat[:, None] == tl.gather(flat, others, 0)[None, :]) & (lanes[:, None] < others[None, :])
        repeats += tl.sum(tl.where(is_repeat, tl.gather(counts, others, 0)[None, :], 0), 1)
    return mask & tl.reshape(repeats == 0, keys.shape)


@triton.jit
def load_once(addresses: tl.tensor, mask: tl.tensor, word: tl.constexpr) -> tl.tensor:
    """Elements that other blocks update, in the low bits of a `word`.

    Several threads may each do a plain load of one element, get different values, and then take different branches.
    An atomic is done by one thread, which shares the result.
    """
    size: tl.constexpr = word.primitive_bitwidth // 8
    places = addresses.to(tl.int64)
    found = tl.atomic_or((places // size * size).to(tl.pointer_type(word)), 0, mask=mask, sem="acquire")
    return found >> (places % size * 8).to(word)


@triton.jit
def atomic_by_cas(
    array: tl.tensor, offsets: tl.tensor, values: tl.tensor, expected: tl.tensor, mask: tl.tensor,
    combine: tl.constexpr, word: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An atomic update that the hardware lacks, as a compare-and-swap loop on the `word` that holds each element.

    `combine(present, values, expected)` gives the new element. All are unsigned bits. It returns the old element.
    """
    size: tl.constexpr = word.primitive_bitwidth // 8
    addresses, start = (array + offsets).to(tl.int64), array.to(tl.int64)
    shifts = (addresses % size * 8).to(word)
    seen = tl.zeros(offsets.shape, word)
    pending = mask
    while tl.max(pending.to(tl.int32)) > 0:
        present = (seen >> shifts).to(values.dtype)
        wanted = seen ^ ((present ^ combine(present, values, expected)).to(word) << shifts)
        # A swap takes no mask, so the finished lanes exchange 0 for 0 in the array's first word.
        words = (tl.where(pending, addresses, start) // size * size).to(tl.pointer_type(word))
        found = tl.atomic_cas(words, tl.where(pending, seen, 0), tl.where(pending, wanted, 0))
        pending = pending & (found != seen)
        seen = tl.where(pending, found, seen)
    return (seen >> shifts).to(values.dtype)
