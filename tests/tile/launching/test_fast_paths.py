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
