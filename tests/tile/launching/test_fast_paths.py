import numpy as np
from helpers.kernels import kernel_from

SCALE = """
def kernel(x, factor, step: asc2.ConstExpr[int]):
    x = asc2.global_tensor(x, [8])
    asc2.copy_out(asc2.copy_in(x, [0], [8]) * factor + step, x, [0])
"""


def test_launches_that_differ_only_in_a_dtype_a_number_or_a_constant_get_their_own_code():
    kernel = kernel_from(SCALE)
    for dtype, factor, step in [("f4", 2, 1), ("i4", 2, 1), ("i4", 2, 5), ("f4", 2, 5), ("f4", 0.5, 5)] * 2:
        for _ in range(3):  # the third has the inline cache
            kernel[1](x := np.arange(8, dtype=dtype), factor, step)
            np.testing.assert_array_equal(x, np.arange(8) * factor + step)


def test_warm_launches_tell_none_from_a_number_and_equal_constants_of_other_types():
    kernel = kernel_from("""
def kernel(x, offset, kind: asc2.ConstExpr):
    x = asc2.global_tensor(x, [8])
    added = (0 if offset is None else offset) + 100 * isinstance(kind, float) + 10 * isinstance(kind, bool)
    asc2.copy_out(asc2.copy_in(x, [0], [8]) + added, x, [0])
""")
    for offset, kind, expected in [(None, 1, 0), (5, 1, 5), (5, 1.0, 105), (5, True, 15)] * 2:
        for _ in range(3):
            kernel[1](x := np.zeros(8, "f4"), offset, kind)
            np.testing.assert_array_equal(x, expected)
