import numpy as np
import pytest
from helpers.harness import integers
from helpers.kernels import kernel_from

import tilery

FUNCTIONS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda _, new: new,
}


def test_each_returns_what_was_there_and_zero_outside(run):
    old, x = integers((len(FUNCTIONS), 3, 13), "int32"), integers((4, 16), "int32")
    line = "asc2.copy_out(asc2.atomic_{1}(asc2.copy_in(x, [0, 0], [4, 16]), memory[{0}], [0, 0]), out[0][{0}], [0, 0])"
    lines = [line.format(place, name) for place, name in enumerate(FUNCTIONS)]
    lines.append(f"asc2.copy_out(asc2.copy_in(memory, [0, 0, 0], [{len(FUNCTIONS)}, 4, 16]), out[1], [0, 0, 0])")
    result = run("\n".join(lines), x=x, memory=old, out=np.full((2, len(FUNCTIONS), 4, 16), 9, "int32"))
    new = [function(each, x[:3, :13]) for each, function in zip(old, FUNCTIONS.values(), strict=True)]
    np.testing.assert_array_equal(result, np.pad([old, new], [(0, 0), (0, 0), (0, 1), (0, 3)]))


def test_compare_and_swap_compares_bits(run):
    memory = np.float32([1, 2, np.nan, -0.0])
    body = """
        found = asc2.atomic_cas(asc2.copy_in(wanted, [0], [4]), asc2.full([4], 7.0), memory, [0])
        asc2.copy_out(found, out[0], [0])
        asc2.copy_out(asc2.atomic_cas(2, 8, memory, [1]), out[0], [0])
        asc2.copy_out(asc2.copy_in(memory, [0], [4]), out[1], [0])
    """
    result = run(body, memory=memory, wanted=np.float32([1, 3, np.nan, 0]), out=np.zeros((2, 4), "f4"))
    np.testing.assert_array_equal(result, [[2, 2, np.nan, 0], [7, 8, 7, 0]])


@pytest.fixture
def two_threads():
    before = tilery.get_num_threads()
    tilery.set_num_threads(2)
    yield
    tilery.set_num_threads(before)


@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["llvm", "c"])
def test_threads_that_contend(two_threads, backend):
    """Tickets are distinct, a spin lock guards a plain update, and rows that overlap across pages lose nothing."""
    kernel = kernel_from(
        """
        def kernel(counters_ptr, tickets_ptr, sums_ptr, n):
            counters, sums = asc2.global_tensor(counters_ptr, [3]), asc2.global_tensor(sums_ptr, [n])
            asc2.copy_out(asc2.block_idx(), asc2.global_tensor(tickets_ptr, [n]), [asc2.atomic_add(1, counters, [0])])
            while asc2.atomic_cas(0, 1, counters, [1]):
                pass
            asc2.copy_out(asc2.copy_in(counters, [2]) + 1, counters, [2])
            asc2.atomic_xchg(0, counters, [1])
            asc2.atomic_add(asc2.full([3000], 1), sums, [asc2.block_idx() % 7 * 500])
            asc2.atomic_add(1, sums, [3000])
        """,
        backend=backend,
    )
    counters, tickets, sums, expected = np.zeros(3, "int64"), *np.zeros((3, blocks := 20_000), "int32")
    kernel[blocks](counters, tickets, sums, blocks)
    for residue, count in enumerate(np.bincount(np.arange(blocks) % 7)):
        expected[residue * 500 :][:3000] += count
    expected[3000] += blocks
    assert counters.tolist() == [blocks, 0, blocks] and sorted(tickets) == list(range(blocks))
    np.testing.assert_array_equal(sums, expected)


def test_a_row_that_covers_every_lock(two_threads):
    kernel = kernel_from("""
        def kernel(out, n):
            asc2.atomic_add(asc2.full([600], 1), asc2.global_tensor(out, [600], [n]), [0])
    """)
    for stride in (300, 1000):  # most of the table of locks, and more than all of it
        kernel[50](out := np.zeros(600 * stride, "int32"), stride)
        assert (out[::stride] == 50).all() and out.sum() == 600 * 50


@pytest.mark.cpu
def test_an_unused_result_takes_no_room():
    kernel = kernel_from("""
        def kernel(out):
            asc2.atomic_add(asc2.full([1000], 1.0), asc2.global_tensor(out, [1000]), [0])
    """)
    assert "UB: 4000 of" in kernel.explain(np.zeros(1000, "f4"))
