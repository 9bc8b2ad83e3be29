"""Tile kernels through Triton: against the CPU back end, on tensors of the device, and compiled for real chips."""

import pickle
import random

import numpy as np
import pytest
import torch
from helpers.harness import Fenced, assert_matches, float_samples, integers, ulp_errors
from helpers.kernels import MixedKernel, RandomKernel, kernel_from

import tilery
from tilery import tile
from tilery.codegen.triton.targets import A100, H100, MI300X
from tilery.support.dtypes import DTYPES
from tilery.support.errors import KernelBoundsError, KernelError, KernelTypeError
from tilery.tile import ConstExpr


@tile.jit
def scale(x_ptr, out_ptr, size, factor, width: ConstExpr[int] = 100):
    x, out = tile.global_tensor(x_ptr, [size]), tile.global_tensor(out_ptr, [size])
    for start in range(tile.block_idx() * width, size, tile.block_num() * width):
        tile.copy_out(tile.copy_in(x, [start], [width]) * factor, out, [start])


def printed(kernel, *given, **hints):
    return kernel.specialised_for_trial(given, hints)[0].image.kernel


@pytest.mark.parametrize("seed", range(1000, 1026))
def test_a_random_kernel_equals_the_cpus_and_compiles_for_a_chip(seed, capsys):
    chance, dtype = random.Random(seed), list(DTYPES.values())[seed % len(DTYPES)].numpy

    def outcome(backend):
        x, z = (integers(case.shape, dtype, number) for number in range(2))
        y = np.random.default_rng(seed).choice([0, 1, 3, 100, 120], case.shape).astype(dtype)
        (kernel := kernel_from(case.source, backend=backend))[1](x, y, z, *case.numbers)
        return capsys.readouterr().out, (x, z), kernel, (x, y, z, *case.numbers)

    while True:  # some draws break a rule of the language
        case = (MixedKernel if seed % 2 else RandomKernel)(chance, dtype)
        try:
            text, expected, *_ = outcome("llvm")
            break
        except (KernelError, KernelTypeError):
            capsys.readouterr()
    own_text, actual, kernel, given = outcome("triton")
    assert own_text == text, case.source
    for array, reference in zip(actual, expected, strict=True):
        assert_matches(array, reference)
    if seed % 3 == 0:
        assert printed(kernel, *given).assembly([A100, H100, MI300X][seed // 3 % 3])


def test_tensors_of_the_device_need_no_back_end_named(device):
    x, out = torch.arange(1001.0, device=device), torch.zeros(1001, device=device)
    assert "tl.load" in scale.explain(x, out, 1000, 2.0)
    for factor in (2.0, 3.0, 4.0):  # the later launches take the fast path
        scale[3](x, out, 1000, factor, 100)
        assert out.tolist() == [*(factor * np.arange(1000)), 0]
    scale[None](x[1:], x[1:], 1000, 2.0, 100)
    assert x.tolist() == list(range(0, 2002, 2)) and out._version == 3


def test_host_arrays_do_not_mix_with_tensors_of_the_device(device):
    with pytest.raises(tilery.ArgumentError, match="all its arrays on one device"):
        scale[1](np.ones(4, "float32"), torch.ones(4, device=device), 4, 2.0)


def test_a_failed_check_writes_nothing_and_raises_the_cpus_error_once(device, gpu):
    with pytest.raises(KernelBoundsError) as on_cpu:
        scale[1](np.ones(8, "float32"), np.ones(8, "float32"), 9, 2.0)
    memory = torch.ones(16, device=device)
    with pytest.raises(KernelBoundsError) as on_gpu:
        scale[2](torch.ones(8, device=device), memory[:8], 9, 2.0)
        gpu.synchronise()
    gpu.synchronise()
    assert str(on_gpu.value) == str(on_cpu.value) and memory.tolist() == [1] * 16


def test_a_check_that_fails_in_a_loop_ends_the_blocks_writes():
    kernel = kernel_from(
        """
        def kernel(out_ptr, count):
            out = asc2.global_tensor(out_ptr, [8])
            for i in range(count):
                asc2.device_assert(i < 3, "too far")
                asc2.copy_out(asc2.full([1], 7, asc2.int32), out, [i])
        """,
        backend="triton",
    )
    (out := Fenced((8,), "int32")).array[:] = 0
    with pytest.raises(tilery.TileryError, match="too far"):
        kernel[1](out.array, 1 << 40)
    assert out.array.tolist() == [7, 7, 7, 0, 0, 0, 0, 0] and out.is_intact()


def test_offsets_have_64_bits(device):
    size = (1 << 32) + 200
    try:
        x = torch.empty(size, dtype=torch.int8, device=device)  # on the host its pages are never touched
    except RuntimeError:
        pytest.skip("the GPU has too little memory")
    kernel = kernel_from(
        """
    def kernel(x_ptr, rows):
        x = asc2.global_tensor(x_ptr, [rows, 8])
        asc2.copy_out(asc2.copy_in(x, [rows - 2, 0], [3, 8]) + 1, x, [rows - 2, 0])
    """,
        portable=False,
    )
    x[-24:], x[:256] = 5, 0
    kernel[1](x, size // 8)
    assert x[-24:].tolist() == [5] * 8 + [6] * 16 and not x[:256].any()


def test_a_barrier_orders_a_store_and_a_load_that_threads_do_not_share():
    kernel = kernel_from(
        """
        def kernel(x_ptr, out_ptr):
            x, out = asc2.global_tensor(x_ptr, [256]), asc2.global_tensor(out_ptr, [256])
            asc2.copy_out(asc2.copy_in(x, [0], [256]) + 1, out, [0])
            asc2.copy_out(asc2.copy_in(out, [128], [128]), x, [0])
        """,
        backend="triton",
    )
    source = printed(kernel, np.ones(256, "f4"), np.ones(256, "f4")).source
    assert source.index("tl.store(out_ptr") < source.index("tl.debug_barrier()") < source.index("tl.load(out_ptr")
    assert source.count("tl.debug_barrier()") == 1


def test_a_half_precision_product_of_tiles_of_any_size_uses_tensor_cores():
    kernel = kernel_from(
        """
        def kernel(a_ptr, b_ptr, c_ptr, depth):
            a, b = asc2.global_tensor(a_ptr, [100, depth]), asc2.global_tensor(b_ptr, [depth, 96])
            total = asc2.zeros([100, 96])
            for k in range(0, depth, 48):
                total = total + asc2.copy(asc2.copy_in(a, [0, k], [100, 48]) @ asc2.copy_in(b, [k, 0], [48, 96]))
            asc2.copy_out(total, asc2.global_tensor(c_ptr, [100, 96]), [0, 0])
        """,
        backend="triton",
        portable=False,
    )
    given = a, b, c, _ = integers((100, 112), "float16"), integers((112, 96), "float16"), np.zeros((100, 96), "f4"), 112
    kernel[1](*given, num_warps=8, num_stages=2)
    assert_matches(c, a.astype("f4") @ b.astype("f4"))
    code = printed(kernel, *given, num_warps=8, num_stages=2)
    assert (code.warps, code.stages) == (8, 2) and "wgmma" in code.assembly(H100) and "mma.sync" in code.assembly(A100)


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sqrt"])
def test_functions_are_within_four_units_in_the_last_place(name):
    kernel = kernel_from(
        f"""
        def kernel(x, out, size):
            x, out, at = asc2.global_tensor(x, [size]), asc2.global_tensor(out, [size]), [asc2.block_idx() * 8192]
            asc2.copy_out(asc2.{name}(asc2.copy_in(x, at, [8192])), out, at)
        """,
        backend="triton",
    )
    x = float_samples(np.float32)[::8].copy()
    kernel[x.size // 8192 + 1](x, out := np.empty_like(x), x.size)
    with np.errstate(all="ignore"):
        assert ulp_errors(out, getattr(np, name)(x.astype(np.float64))).max() <= 4
    assert printed(kernel, x, out, x.size).assembly(H100)


EVERY_HELPER = """
def kernel(x_ptr, n_ptr):
    x, n = asc2.global_tensor(x_ptr, [48]), asc2.global_tensor(n_ptr, [48])
    a, k = asc2.copy_in(x, [0], [48]), asc2.copy_in(n, [0], [48])
    k = k // (k - 1) + k % 5 + a.to(k.dtype) + asc2.cumsum(k, 0)
    a = asc2.maximum(a, a.max()) + asc2.sort(a) + asc2.cumprod(a, 0)
    asc2.atomic_max(a, x, [0])
    asc2.atomic_add(k, n, [0])
"""


@pytest.mark.parametrize(("floats", "whole"), [("float32", "int32"), ("float16", "int8"), ("float64", "int64")])
@pytest.mark.parametrize("target", [A100, MI300X], ids=lambda target: target.architecture)
def test_divisions_scans_sorts_and_atomics_compile_for_a_chip(floats, whole, target):
    kernel = kernel_from(EVERY_HELPER, backend="triton", portable=False)
    assert printed(kernel, np.ones(48, floats), np.ones(48, whole)).assembly(target)


def test_a_tile_beyond_tritons_limit_is_refused():
    with pytest.raises(KernelError, match="on a GPU a tile has at most 1,048,576 elements"):
        tile.jit(scale, backend="triton", portable=False)[1](*np.ones((2, 4), "f4"), 4, 2.0, (1 << 20) + 1)


def test_autotune_searches_warps_too():
    kernel = tile.autotune([{"width": 64}], ["size"])(tile.jit(scale, backend="triton"))
    kernel[1](x := integers((100,)), out := np.zeros(100, "f4"), 100, 2.0)
    assert_matches(out, 2 * x)
    assert len({trial.choices["num_warps"] for trial in kernel.trials if trial.status == "ok"}) > 1


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_a_block_reads_once_what_other_blocks_update(dtype):
    """With plain loads its warps could see different values, and disagree about the branch."""
    kernel = kernel_from(
        """
        def kernel(totals_ptr):
            totals = asc2.global_tensor(totals_ptr, [3])
            if asc2.copy_in(totals, [1]) < 100:
                asc2.atomic_add(asc2.copy_in(totals, [0], [4], pad_value=9)[::-1][:3], totals, [0])
        """,
        backend="triton",
        portable=False,
    )
    kernel[1](totals := np.array([1, 2, 3], dtype))
    assert totals.tolist() == [10, 5, 5]
    assert "tl.load" not in (code := printed(kernel, totals)).source and "ld.volatile" not in code.assembly(H100)


def test_a_printed_kernel_reaches_a_worker_unchanged():
    kernel = kernel_from("def kernel(x):\n    asc2.copy_out(True, asc2.global_tensor(x, [1]), [0])", backend="triton")
    copy = pickle.loads(pickle.dumps(printed(kernel, np.zeros(1, bool))))
    assert copy.parameters[0].type_name == "*u1"
