"""The steps that change no result still reach the CPU's loops."""

import re

import numpy as np
import pytest
from helpers.kernels import kernel_from


def loops_of(body):
    kernel = kernel_from("def kernel(x, n):\n x = asc2.global_tensor(x, [8, 512])\n " + body)
    return kernel.explain(np.zeros(4096, "f4"), 3).partition("\nloops:\n")[2]


def test_a_prefetch_names_each_cache_line_of_its_window():
    loops = loops_of("asc2.prefetch(x, [1, 32], [3, 40])")
    rows, lines = re.findall(r"for (\S+) in unrolled\(3\b", loops)
    assert f"prefetch(x[{rows}*512 + {lines}*16 + 544], L1)" in loops


@pytest.mark.parametrize(
    ("factor", "body", "loop"),
    [
        (4, "asc2.copy_out(i, x, [0, 0])", r"unrolled\(\S+, by=4\)"),
        (1000, "asc2.copy_out(i, x, [0, 0])", r"unrolled\(\S+, by=16\)"),
        (4, "for _ in range(n): asc2.copy_out(i, x, [0, 0])", r"range\(\S+\)"),
    ],
)
def test_only_a_loop_around_straight_line_code_is_unrolled(factor, body, loop):
    assert re.search(f"for i in {loop}:", loops_of(f"for i in asc2.range(n, unroll_factor={factor}):\n  {body}"))


@pytest.mark.cpu
@pytest.mark.parametrize("misalignment", [0, 1, 4, 8, 12])
def test_a_huge_array_is_written_past_the_cache_at_any_alignment(misalignment):
    kernel = kernel_from("""
def kernel(x, out, n: int):
    values = asc2.copy_in(asc2.global_tensor(x, [n]), [asc2.block_idx() * 1024], [1024])
    asc2.copy_out(values + 1, asc2.global_tensor(out, [n]), [asc2.block_idx() * 1024])
""")
    x, whole = np.arange(2500, dtype="f4"), np.zeros(9 << 20, "f4")
    kernel[3](x, out := whole[misalignment:], len(x))
    np.testing.assert_array_equal(out[:4096], np.pad(x + 1, (0, 4096 - len(x))))
    assert re.search("movnt|stnp", kernel.assembly(x, out, len(x)))


@pytest.mark.cpu
def test_a_masked_store_of_two_bytes_compiles_for_arm(monkeypatch):
    kernel = kernel_from("""
def kernel(x, out, rows: int, columns: int, factor: int):
    values = asc2.copy_in(asc2.global_tensor(x, [rows, columns]), [0, 0], [32, 32])
    asc2.copy_out(values * factor, asc2.global_tensor(out, [rows, columns]), [0, 0])
""")
    x, out = np.arange(15, dtype="i1").reshape(3, 5), np.zeros((3, 5), "i1")
    kernel[1](x, out, 3, 5, 3)
    np.testing.assert_array_equal(out, x * 3)
    monkeypatch.setenv("TILERY_CPU", "neoverse-v1")
    assert re.search(r"stu?r\s*b", kernel.assembly(x, out, 3, 5, 3))
