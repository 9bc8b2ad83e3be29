"""Grids of several axes, arrays that are not contiguous, and arrays with no axes."""

import numpy as np
import pytest
import torch
from helpers.harness import Fenced, graph_of, integers
from helpers.kernels import kernel_from

import tilery
import tilery.op as O
import tilery.tile as asc2
from tilery.runtime import DefaultNPURuntime, NpuTensor

POSITIONS = """
    def kernel(out_ptr, scale: asc2.ConstExpr = 1):
        x, y, z = asc2.block_idx(), asc2.block_idx(1), asc2.block_idx(axis=2)
        out = asc2.global_tensor(out_ptr, [asc2.block_num(), asc2.block_num(1), asc2.block_num(2)])
        asc2.copy_out(100 * x + 10 * y + z + asc2.sub_block_num() + asc2.sub_block_idx(), out, [x, y, z])
"""


def positions(*grid):
    return 1 + sum(weight * axis for weight, axis in zip((100, 10, 1), np.indices(grid), strict=False))


def test_grids_of_one_to_three_axes(interpret):
    kernel = kernel_from(POSITIONS, interpret=interpret)
    for grid in [(3,), (2, 5), (4, 3), (3, 1, 4), (2, 3, 2), (6,), (0,), (2, 0, 3)]:
        kernel[grid](out := np.zeros(grid, "int32"))
        np.testing.assert_array_equal(out, positions(*grid))
    kernel[0](out := np.zeros(1, "int32"))
    assert not out.any() and "blocks1" in kernel[2, 2].explain(out)


@pytest.mark.cpu
def test_none_is_a_block_for_each_core():
    kernel = kernel_from(POSITIONS)
    kernel[None](on_cpu := np.zeros(300, "int32"))
    kernel[None](on_npu := NpuTensor(np.zeros(300, "int32")))
    assert (np.count_nonzero(on_cpu), np.count_nonzero(on_npu.numpy())) == (tilery.get_num_threads(), 24)


@pytest.mark.cpu
def test_a_grid_is_exported_and_tuned(tmp_path):
    kernel, out = kernel_from(POSITIONS), NpuTensor(np.zeros((3, 4), "int32"))
    DefaultNPURuntime.load_and_run(kernel[3, 4].export_npu(tmp_path, out), [out])
    np.testing.assert_array_equal(out.numpy(), positions(3, 4))
    tuned = asc2.autotune([{"scale": 1}, {"scale": 2}])(kernel)
    tuned[lambda _: (0, 4)](on_host := np.zeros((3, 4), "int32"))
    assert not tuned.trials
    tuned[3, 4](on_host)
    np.testing.assert_array_equal(on_host, positions(3, 4))
    assert [trial.status for trial in tuned.trials] == ["ok", "ok"]


def test_a_grid_of_open_sizes_in_a_graph():
    kernel = kernel_from(POSITIONS)

    @asc2.operator(lambda x: x)
    def numbered(x, out):
        kernel[x.shape](out)

    with O.graph() as builder:
        numbered(O.tensor(("M", "N"), "int32"))
    module = tilery.compile(builder.graph)
    for grid in [(2, 3), (5, 1), (0, 2)]:
        np.testing.assert_array_equal(module(np.zeros(grid, "int32")), positions(*grid))


SCALE = """
    def kernel(x_ptr, out_ptr, m, n):
        x, out = asc2.global_tensor(x_ptr, [m, n]), asc2.global_tensor(out_ptr, [m, n])
        at = [4 * asc2.block_idx(), 16 * asc2.block_idx(1)]
        asc2.copy_out(asc2.copy_in(x, at, [4, 16]) * 2 + asc2.copy_in(x[m - 1], [1]), out, at)
"""
VIEWS = {
    "columns": lambda array: array[:, 3:40],
    "transposed": lambda array: array.T[:9, :37],
    "steps": lambda array: array[::5, ::2],
    "reversed": lambda array: array[::-3, 40::-1],
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_arrays_are_read_and_written_in_place(interpret, view):
    kernel, source, target = kernel_from(SCALE, interpret=interpret), Fenced((40, 64), "f4"), Fenced((40, 64), "f4")
    source.array[...], target.array[...], expected = integers((40, 64)), 99, np.full((40, 64), 99, "f4")
    x = VIEWS[view](source.array)
    grid = asc2.ceildiv(x.shape[0], 4), asc2.ceildiv(x.shape[1], 16)
    kernel[grid](x, VIEWS[view](target.array), *x.shape)
    VIEWS[view](expected)[...] = x * 2 + x[-1, 1]
    np.testing.assert_array_equal(target.array, expected)
    kernel[grid](x.copy(), out := np.zeros(x.shape, "f4"), *x.shape)
    np.testing.assert_array_equal(out, VIEWS[view](expected))
    assert source.is_intact() and target.is_intact()


def test_torch_views_and_broadcasts():
    kernel, row, out = kernel_from(SCALE), torch.arange(16.0).bfloat16(), torch.zeros(16, 4).bfloat16()
    kernel[1, 1](row.expand(4, 16), out.T, 4, 16)
    assert torch.equal(out.T, row.expand(4, 16) * 2 + 1) and out._version > 0
    with pytest.raises(tilery.ArgumentError, match="out_ptr is a broadcast view"):
        kernel[1, 1](out.T, row.expand(4, 16), 4, 16)
    with pytest.raises(asc2.KernelBoundsError, match="x_ptr is not contiguous.*axis 1 is 8 instead of 16"):
        kernel[1, 1](row.expand(4, 16), out.T, 4, 8)


@pytest.mark.parametrize("view", VIEWS)
def test_strides_that_the_kernel_is_told(interpret, view):
    source = """
        def kernel(x_ptr, out, n, row_stride, stride):
            row = asc2.global_tensor(x_ptr + asc2.block_idx() * row_stride, [n], STRIDES)
            result = asc2.copy_in(row, [0], [16]) + asc2.copy_in(row, [16], [32]).sum()
            asc2.copy_out(result, asc2.global_tensor(out, [8, 16])[asc2.block_idx()], [0])
    """
    x = VIEWS[view](integers((40, 64)))
    arguments = x, (out := np.zeros((8, 16), "f4")), x.shape[1], *(stride // 4 for stride in x.strides)
    kernel_from(source.replace("STRIDES", "[stride]"), interpret=interpret)[8](*arguments)
    np.testing.assert_array_equal(out, x[:8, :16] + x[:8, 16:].sum(1, keepdims=True))
    with pytest.raises(asc2.KernelError, match="an address that is moved in it has no shape; give strides="):
        kernel_from(source.replace("STRIDES", "None"), interpret=interpret)[8](*arguments)


NUMBER = """
    def kernel(out_ptr, factor, count, total_ptr):
        out = asc2.global_tensor(out_ptr, [count])
        for i in range(count + 0):
            asc2.copy_out(factor * i if factor > 0 else factor.dtype.size, out, [i])
        asc2.copy_out(asc2.copy_in(out, [0], [8]).sum(), asc2.global_tensor(total_ptr + 0, []), [])
"""


@pytest.mark.cpu
@pytest.mark.parametrize("make", [np.array, torch.tensor, lambda value: NpuTensor(np.array(value))])
def test_an_array_with_no_axes_is_a_number_or_an_address(interpret, make):
    kernel, out, total = kernel_from(NUMBER, interpret=interpret), np.zeros(5), np.zeros(())
    for factor in (0.5, 2.0):
        kernel[1](out, make(factor), make(4), total)
        assert (out.tolist(), total) == ([0, factor, 2 * factor, 3 * factor, 0], 6 * factor)
    with pytest.raises(TypeError):
        kernel[1](out, make([2.0, 3.0]), make(4), total)


def test_a_graphs_tensor_with_no_axes():
    kernel = kernel_from("""
        def kernel(x, factor, out):
            scaled = asc2.copy_in(asc2.global_tensor(x, [8]), [0], [8]) * factor
            asc2.copy_out(scaled, asc2.global_tensor(out, [8]), [0])
    """)

    @asc2.operator(lambda x, _: x)
    def scaled(x, factor, out):
        kernel[1](x, factor, out)

    x, factor = integers((8,)), np.array(3, "f4")
    np.testing.assert_array_equal(tilery.compile(graph_of(scaled, x, factor))(x, factor), 3 * x)


def test_constants_that_are_iterators_or_have_no_axes(interpret):
    source = """
    def kernel(out, shape: asc2.ConstExpr, value: asc2.ConstExpr):
        asc2.copy_out(asc2.full(shape, 2 * value), asc2.global_tensor(out, shape), [0, 0])
    """
    kernel = kernel_from(source, interpret=interpret)
    for value in (torch.tensor(1.5), torch.tensor(2.5), np.array(3)):
        kernel[1](out := np.zeros((2, 3), "f4"), reversed([3, 2]), value)
        assert out.tolist() == [[2 * value.item()] * 3] * 2
    with pytest.raises(ValueError, match="shape is an iterator of more than 10,000"):
        kernel[1](out, iter(int, 1), 0)
