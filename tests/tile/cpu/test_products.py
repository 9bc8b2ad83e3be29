import re

import numpy as np
import pytest
from helpers.harness import Fenced, integers
from helpers.kernels import kernel_from
from ml_dtypes import bfloat16

from tilery.tile.cpu import packing

ACCUMULATING = """
def kernel(a, b, c, m: int, n: int, k: int):
    a, b = asc2.global_tensor(a, [m, k]), asc2.global_tensor(b, [k, n])
    row, total = asc2.block_idx() * 16, asc2.zeros_acc([16, 32], asc2.float32)
    for start in range(0, k, 48):
        left = asc2.copy_in(a, [row, start], [16, 48], pad_value={left})
        asc2.matmul_acc(total, left, asc2.copy_in(b, [start, 0], [48, 32], pad_value={right}))
    asc2.copy_out(total, asc2.global_tensor(c, [m, n]), [row, 0])
"""


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(("left", "right"), [(0, 0), (2, 3), (0, "float('inf')")])
def test_tiles_inside_and_over_the_edges(left, right, dtype):
    kernel = kernel_from(ACCUMULATING.format(left=left, right=right))
    for m, n, k in [(32, 32, 96), (19, 30, 97), (16, 32, 64), (1, 1, 1)]:
        a, b, c = Fenced((m, k), dtype), Fenced((k, n), dtype), Fenced((m, n), np.float32)
        a.array[...], b.array[...] = integers((m, k)), integers((k, n), seed=1)
        kernel[-(-m // 16)](a.array, b.array, c.array, m, n, k)
        padding = sum([left * (np.inf if isinstance(right, str) else right)] * (-k % 48))
        np.testing.assert_array_equal(c.array, a.array.astype(float) @ b.array.astype(float) + padding)
        assert c.is_intact()


@pytest.mark.cpu
@pytest.mark.parametrize(("cpu", "instruction"), [("znver4", "vdpbf16ps"), ("neoverse-v1", "bfdot")])
def test_it_multiplies_pairs_and_prefetches(cpu, instruction, monkeypatch):
    monkeypatch.setenv("TILERY_CPU", cpu)
    a, b = np.ones((2, 64, 64), bfloat16)
    assembly = kernel_from(ACCUMULATING.format(left=0, right=0)).assembly(a, b, np.ones((64, 64), "f4"), 64, 64, 64)
    assert instruction in assembly
    assert re.search("prefetcht1|pldl2keep", assembly)


BLOCKED = """
def kernel(a, b, c, m: int, n: int, k: int):
    a, b = asc2.global_tensor(a, [m, k]), asc2.global_tensor(b, [k, n])
    total = asc2.zeros_acc([{rows}, {columns}], asc2.float32)
    for start in range(0, k, {depth}):
        left = asc2.copy_in(a, [0, start], [{rows}, {depth}])
        right = asc2.copy_in(b, [start, 0], [{depth}, {columns}], pad_value=3)
        asc2.matmul_acc(total, left, right * 2)
    asc2.copy_out(total, asc2.global_tensor(c, [m, n]), [0, 0])
"""


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype"),
    [(1, 256, 40, "f4"), (1, 296, 1, "f4"), (20, 152, 40, "f4"), (13, 64, 16, "f4"), (1, 256, 6, bfloat16)],
)
def test_panels_packed_by_the_microkernel(rows, columns, depth, dtype, monkeypatch):
    monkeypatch.setattr(packing, "_NARROWEST_FUSED_PANEL", 0)  # for CPUs with short vectors too
    kernel = kernel_from(BLOCKED.format(rows=rows, columns=columns, depth=depth))
    for m, n, k in [(rows, columns, 3 * depth), (max(1, rows - 1), columns - 1, 2 * depth + 1), (1, 64, depth)]:
        a, b, c = Fenced((m, k), dtype), Fenced((k, n), dtype), Fenced((m, n), np.float32)
        a.array[...], b.array[...] = integers((m, k)), integers((k, n), seed=1)
        kernel[1](a.array, b.array, c.array, m, n, k)
        np.testing.assert_array_equal(c.array, a.array.astype(float) @ b.array.astype(float) * 2)
        assert c.is_intact()
    assert "panel: float32" in kernel.explain(a.array, b.array, c.array, m, n, k)


@pytest.mark.cpu
@pytest.mark.parametrize(("dtype", "stored"), [("f4", "float32[32, 64]"), ("f2", "float32[32, 128]")])
def test_panels_share_a_buffer_only_if_their_rows_are_four_lines_long(dtype, stored, monkeypatch):
    monkeypatch.setenv("TILERY_CPU", "znver4")
    kernel = kernel_from(BLOCKED.format(rows=48, columns=128, depth=32))
    a, b = np.ones((2, 128, 128), dtype)
    assert f"{stored} from" in kernel.explain(a, b, np.ones((128, 128), "f4"), 48, 128, 128)
