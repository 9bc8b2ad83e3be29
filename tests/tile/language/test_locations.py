"""Moves that the language inserts, what they count against a chip, and kernels that are not portable."""

import re

import numpy as np
import pytest
import torch
from helpers.harness import integers, normal
from helpers.kernels import kernel_from

import tilery.tile as asc2
from tilery.runtime import NpuTensor

X = np.zeros((256, 256), "f4")


def peaks(body, **options):
    lines = "".join(f"    {line}\n" for line in ["x = asc2.global_tensor(x, [256, 256])", *body.split("; ")])
    text = kernel_from(f"def kernel(x):\n{lines}", **options).explain(X)
    return {memory: int(size) for memory, size in re.findall(r"^(\w+): (\d+) of", text, re.MULTILINE)}


def test_attention_on_plain_tiles(run):
    q, k, v = normal((5, 12)), normal((16, 12), seed=1), normal((16, 7), seed=2)
    body = """
        q, k, v = asc2.copy_in(q, [0, 0], [5, 12]), asc2.copy_in(k, [0, 0], [16, 12]), asc2.copy_in(v, [0, 0], [16, 7])
        asc2.copy_out(asc2.softmax(q @ k.T) @ v, out, [0, 0])
    """
    expected = torch.tensor(q @ k.T).softmax(1).numpy() @ v
    np.testing.assert_allclose(run(body, q=q, k=k, v=v, out=np.zeros((5, 7), "f4")), expected, atol=1e-6)


def test_accumulators_in_arithmetic_and_around_loops(run):
    a, bias = integers((8, 8)), integers((8,))
    body = """
        a, row = asc2.copy_in(a, [0, 0], [8, 8]), asc2.copy_in(bias, [0], [8])
        total, power = asc2.zeros_acc([8, 8], bias=row), a
        asc2.matmul_acc(total, a, a.to(L1), hf32=True)
        before = total * 1
        for _ in range(n):
            total += asc2.matmul(a, power, row)
            power = power @ a.to(L0B)
        asc2.copy_out(total - before + power.max() + before.T, out, [0, 0])
    """
    expected = a @ a + a @ a @ a + 2 * bias + (a @ a @ a).max() + (a @ a + bias).T
    np.testing.assert_array_equal(run(body, a=a, bias=bias, n=2, out=np.zeros((8, 8), "f4")), expected)


@pytest.mark.cpu
def test_the_moves_are_counted():
    load, size = "asc2.copy_in(x, [0, 0], [32, 32])", 32 * 32 * 4
    product = {"L0A": size, "L0B": size, "L0C": size}
    assert peaks(f"asc2.copy_out({load} @ {load}.T, x, [0, 0])") == product | {"L1": 2 * size}
    assert peaks(f"t = {load}; asc2.copy_out((t @ t) + t, x, [0, 0])") == product | {"L1": size, "UB": 3 * size}


@pytest.mark.cpu
def test_an_inserted_move_that_does_not_fit():
    kernel = kernel_from("""
        def kernel(x):
            x = asc2.global_tensor(x, [256, 256])
            asc2.copy_out(asc2.copy_in(x, [0, 0], [128, 256]) @ asc2.copy_in(x, [0, 0], [256, 8]), x, [0, 0])
    """)
    with pytest.raises(asc2.KernelError, match="need 131072 bytes of L0A"):
        kernel[1](NpuTensor(X.copy()))


@pytest.mark.cpu
def test_a_transposition_beside_a_copy_takes_no_room():
    load, size = "asc2.copy_in(x, [0, 0], [64, 64])", 64 * 64 * 4
    assert peaks(f"asc2.copy_out({load}.T, x, [0, 0])") == {"UB": size}
    assert peaks(f"t = {load}; asc2.copy_out(t.T, x, [0, 0]); asc2.copy_out(t, x, [64, 0])") == {"UB": size}
    assert peaks(f"t = {load}; asc2.copy_out(t.T + t, x, [0, 0])") == {"UB": 3 * size}


RULES = {
    "aligned to 32 bytes": "asc2.copy_in(x, [0, 0], [2, 3]) + 0",
    "real_shape is not allowed": "asc2.copy_in(x, [0, 0], [2, 3], L1, real_shape=[2, 3]).to(UB)",
    "no move from L0A to UB": "asc2.copy_in(x, [0, 0], [2, 3], L0A) + 0",
    "no move from L1 to global": "asc2.copy_in(x, [0, 0], [2, 3], L1)",
}


@pytest.mark.cpu
@pytest.mark.parametrize("rule", RULES)
def test_a_chips_rule_holds_unless_it_is_lifted_and_then_only_an_npu_refuses(interpret, rule):
    source = f"""
        def kernel(x, out):
            x = asc2.global_tensor(x, [2, 3])
            asc2.copy_out({RULES[rule]}, asc2.global_tensor(out, [2, 3]), [0, 0])
    """
    x, out = normal((2, 3)), np.zeros((2, 3), "f4")
    with pytest.raises(asc2.KernelError, match=rf"{rule}.*jit\(portable=False\) lifts it"):
        kernel_from(source, interpret=interpret)[1](x, out)
    (free := kernel_from(source, interpret=interpret, portable=False))[1](x, out)
    np.testing.assert_array_equal(out, x)
    with pytest.raises(asc2.KernelError, match="not portable, so ascend910b cannot run it"):
        free[1](NpuTensor(x), NpuTensor(out))


def test_lifting_the_rules_reaches_helpers_and_survives_another_jit():
    @asc2.jit
    def corner(x):
        return asc2.copy_in(x, [0, 0], [2, 3])

    @asc2.jit(portable=False)
    def kernel(x):
        x = asc2.global_tensor(x, [2, 3])
        asc2.copy_out(corner(x) + 1, x, [0, 0])

    asc2.jit(kernel, interpret=True)[1](x := np.zeros((2, 3), "f4"))
    assert x.all()
