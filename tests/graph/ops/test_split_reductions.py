"""Reductions with many terms and few results, which threads share by blocks."""

import numpy as np
import pytest
from helpers.harness import check, graph_of, integers, normal

import tilery
import tilery.op as O

LAYOUTS = [
    ((140_007,), None),
    ((3, 211, 223), None),
    ((1032, 130), 0),
    ((5, 40, 9, 80), (0, 1, 2)),
    ((1, 11, 70_001, 1), (1, 2, 3)),
]
KINDS = ["sum", "mean", "prod", "max", "min", "any", "all"]
DTYPES = ["float32", "int8", "float16", "bool", "float64", "uint16"]


@pytest.mark.parametrize("case", range(15))
def test_each_kind_equals_numpy(case):
    (shape, axis), kind, dtype = LAYOUTS[case % 5], KINDS[case % 7], DTYPES[case % 6]
    x, options = integers(shape, dtype), {"axis": axis, "keepdims": case % 2 == 0}
    if kind in ("prod", "all"):
        x = np.where(x < 0, -1, 1).astype(dtype)
    expected = getattr(np, kind)(x.astype("float64") if x.dtype.kind == "f" else x, **options)
    expected = expected.astype(dtype) if x.dtype.kind == "f" and kind not in ("any", "all") else expected
    module = check(lambda x: getattr(O, kind)(x, **options), [x], expected, 1e-6 * (kind == "mean"))
    assert len(module.compilation.lowered.layers) == 2


@pytest.mark.cpu
@pytest.mark.parametrize("axis", [None, 0])
def test_the_threads_share_it_and_do_not_change_its_bits(axis):
    x, results = normal((1032, 130)), set()
    for threads in (1, 2, 5):
        tilery.set_num_threads(threads)
        module = tilery.compile(graph_of(lambda x: O.sum(x * x, axis), x))
        results.add(module(x).tobytes())
    assert len(results) == 1 and "reduce_blocks" in module.explain()
    np.testing.assert_allclose(module(x), np.square(x, dtype="float64").sum(axis), 1e-6)
