"""Bit operations and bitcasts, on whole tensors and inside `compute`, against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest
from helpers.harness import backend_class, check, check_module, graph_of
from helpers.operators import check_everywhere

import tilery
import tilery.op as O
from tilery.codegen.registry import CPU_BACKENDS
from tilery.graph.ops.elementwise import bitcast

BINARY = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}


def every_form(library, a, b):
    named = [getattr(library, name)(a, b) for name in BINARY]
    symbols = [function(*pair) for function in BINARY.values() for pair in ((a, b), (a, 3), (77, b))]
    return [library.bitwise_not(a), ~a, *named, *symbols]


def in_compute(shape, forms, count):
    """One kernel for all: a leading axis chooses the form."""

    def element(form, i, j):
        first, *others = forms(i, j)
        for number, other in enumerate(others, 1):
            first = O.where(form == number, other, first)
        return first

    return O.compute((count, *shape), element)


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_every_bit_operation_works_on_elements(dtype):
    info = np.iinfo(dtype)
    x = np.array([0, 1, 5, info.bits - 1, info.bits, 100, info.max, info.min, *[-1, -9] * (info.min < 0)], dtype)
    expected = np.stack(np.broadcast_arrays(*every_form(np, x[:, None], x)))
    shape = expected.shape[1:]
    check(lambda x: in_compute(shape, lambda i, j: every_form(O, x[i], x[j]), len(expected)), [x], expected)


def test_every_bit_operation_works_on_indices():
    i, j = np.ogrid[:9, :70]
    expected = np.stack(np.broadcast_arrays(*every_form(np, i - 4, j - 2)))
    check(lambda: in_compute((9, 70), lambda i, j: every_form(O, i - 4, j - 2), len(expected)), [], expected)


def test_nibbles_are_unpacked_by_shifts_of_an_index():
    x = np.arange(0, 256, 5, dtype="uint8")

    def unpacked(x):
        return (O.compute((2 * x.shape[0],), lambda i: x[i >> 1] >> ((i & 1) << 2) & 15),)

    check_everywhere(unpacked, [x], [np.stack([x & 15, x >> 4], 1).ravel().astype("int64")])


@pytest.mark.sweep
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("bits", "other"),
    [("uint16", "float16"), ("int16", ml_dtypes.bfloat16), ("int32", "float32"), ("uint64", "float64")],
)
def test_a_bitcast_keeps_every_bit(bits, other, backend):
    x = np.random.default_rng(0).integers(0, 256, 8000, np.uint8).view(bits)
    graph = graph_of(
        lambda x, y: (bitcast(x, other), O.compute(y.shape, lambda i: ~bitcast(y[i], bits))), x, x.view(other)
    )
    module = backend_class(backend)(graph).get_compiler().compile()
    for results in (module(x, x.view(other)), [each.numpy() for each in graph.forward([x, x.view(other)])]):
        assert [each.dtype for each in results] == [other, bits]
        assert [each.tobytes() for each in results] == [x.tobytes(), (~x).tobytes()]


def test_a_bitcast_is_saved_and_checked():
    x = np.float32([1.5, -0.0, 3])
    check_everywhere(lambda x: (bitcast(x * 2, "int32") >> 23,), [x], [(x * 2).view("int32") >> 23], untyped=True)
    check_module(tilery.compile(graph_of(lambda x: bitcast(x > 1, "uint8"), x)), [x], np.uint8([1, 0, 1]))
    with pytest.raises(tilery.GraphError, match="bitcast: the dtypes must have one size, got float32 and int16"):
        bitcast(x, "int16")
