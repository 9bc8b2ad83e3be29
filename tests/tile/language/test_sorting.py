import numpy as np
import pytest
import torch
from helpers.harness import integers, normal

import tilery.tile as asc2


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "descending"),
    [((700,), -1, "float32", True), ((3, 5, 20), 1, "int16", False), ((4, 48), 1, "float16", False)],
)
def test_sorts_are_stable_and_take_nan_as_the_largest(run, shape, dim, dtype, descending):
    x, origin = integers(shape, dtype), [0] * len(shape)
    x.ravel()[::17] = np.nan if x.dtype.kind == "f" else 100
    body = f"""
        t = asc2.copy_in(x, {origin}, {list(shape)})
        asc2.copy_out(asc2.sort(t, {dim}, {descending}), out[0], {origin})
        asc2.copy_out(t.argsort(dim={dim}, descending={descending}), out[1], {origin})
    """
    expected = torch.tensor(x).double().sort(dim=dim, descending=descending, stable=True)
    np.testing.assert_array_equal(run(body, options={"portable": False}, x=x, out=np.zeros((2, *shape))), expected)


@pytest.mark.parametrize(("length", "k", "largest", "backend"), [(5000, 50, True, "llvm"), (333, 1, False, "c")])
def test_topk_of_a_padded_row(run, length, k, largest, backend):
    x = normal((2, length))
    body = f"""
        row = asc2.copy_in(x[asc2.block_idx()], [0], [{length + 11}], pad_value={"-" * largest}math.inf)
        values, positions = asc2.topk(row * 2, {k}, largest={largest})
        asc2.copy_out(values, out[0][asc2.block_idx()], [0])
        asc2.copy_out(positions, out[1][asc2.block_idx()], [0])
    """
    result = run(body, 2, options={"backend": backend}, x=x, out=np.zeros((2, 2, k)))
    np.testing.assert_array_equal(result, (torch.tensor(x) * 2).topk(k, largest=largest))


@pytest.mark.cpu
def test_a_long_row_is_searched_where_it_lies():
    @asc2.jit
    def best(x, out):
        values, _ = asc2.copy_in(asc2.global_tensor(x, [50_000]), [0], [50_000]).topk(8)
        asc2.copy_out(values, asc2.global_tensor(out, [8]), [0])

    assert "float32[50000] from" not in best.explain(normal((50_000,)), normal((8,))).split("storage:")[1]
