"""Arguments, the cache, storage, and the NPU."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.harness import integers, python
from helpers.kernels import kernel_from

import tilery
import tilery.tile as asc2
from tilery import runtime as R
from tilery.runtime.instructions import Launch, encode


@asc2.jit
def add(
    x_ptr: asc2.GlobalAddress,
    y_ptr: asc2.GlobalAddress,
    out_ptr: asc2.GlobalAddress,
    size: int,
    tile: asc2.ConstExpr[int] = 16,
):
    x, y = asc2.global_tensor(x_ptr, [size]), asc2.global_tensor(y_ptr, [size])
    out = asc2.global_tensor(out_ptr, [size])
    for i in asc2.range(asc2.block_idx(), asc2.ceildiv(size, tile), asc2.block_num(), parallel=True, gm_barrier=True):
        total = asc2.copy_in(x, [i * tile], [tile]) + asc2.copy_in(y, [i * tile], [tile])
        asc2.copy_out(total, out, [i * tile])


X = integers((100,))


@pytest.fixture
def mode(interpret, monkeypatch):
    monkeypatch.setenv("TILERY_INTERPRET", str(int(interpret)))


@pytest.mark.cpu
@pytest.mark.usefixtures("mode")
@pytest.mark.parametrize("wrap", [np.array, torch.tensor, tilery.arrays.Ndarray, R.tensor, R.CPUOnlyTensor])
def test_every_kind_of_array_in_place_and_not(wrap):
    x, out = wrap(X.copy()), wrap(X * 0)
    for _ in range(2):
        add[8](x, x, out, np.int32(100))
        add[3](out, x, size=100, out_ptr=x, tile=32, vf_fusion=True)
    np.testing.assert_array_equal(np.asarray(x), 9 * X)


def test_a_warm_launch_tells_types_and_constants_apart():
    kernel = kernel_from("""
    def kernel(out, number, constant: asc2.ConstExpr):
        out = asc2.global_tensor(out, [2])
        asc2.copy_out(number + 1 - number, out, [0])
        sign = sum(constant) if isinstance(constant, list) else constant
        asc2.copy_out(math.copysign(len(str(constant)), sign), out, [1])
    """)
    for _ in range(2):
        for number, constant, expected in [
            (2**60, 1, [1, 1]),
            (2.0**60, 1.0, [0, 3]),
            (True, True, [1, 4]),
            (0, 0.0, [1, 3]),
            (0, -0.0, [1, -4]),
            (0, [1], [1, 3]),
        ]:
            kernel[1](out := np.zeros(2), number, constant)
            assert out.tolist() == expected


def test_changed_closures_globals_attributes_and_lists_recompile():
    scale, table, settings = 2, [10], SimpleNamespace(shift=100)

    @asc2.jit
    def kernel(out):
        asc2.copy_out(scale + table[0] + settings.shift + THOUSANDS, asc2.global_tensor(out, [1]), [0])

    def result():
        kernel[1](out := np.zeros(1, np.int64))
        return out[0]

    globals()["THOUSANDS"] = 1000
    results = [result(), result()]
    scale = 3
    results.append(result())
    table[0] = 20
    results.append(result())
    settings.shift = 200
    results.append(result())
    globals()["THOUSANDS"] = 2000
    assert [*results, result()] == [1112, 1112, 1113, 1123, 1223, 2223]


THOUSANDS = 0


def test_an_edited_helper_in_another_file_recompiles(tmp_path):
    helper = "import tilery.tile as asc2\n@asc2.jit\ndef value():\n    return {}\n"
    (tmp_path / "imported.py").write_text(helper.format(1))
    (tmp_path / "program.py").write_text(
        "import numpy as np, imported, tilery.tile as asc2\n@asc2.jit\ndef kernel(out):\n"
        "    asc2.copy_out(imported.value(), asc2.global_tensor(out, [1]), [0])\n"
        "def show():\n    kernel[1](out := np.zeros(1, int))\n    print(out[0], end='')\n"
    )
    settings = {"PYTHONPATH": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    edit = f"open(imported.__file__, 'w').write({helper.format(2)!r}); importlib.reload(imported)"
    assert python(f"import imported, importlib, program; program.show(); {edit}; program.show()", **settings) == "12"
    (tmp_path / "imported.py").write_text(helper.format(3))
    assert python("import program; program.show()", **settings) == "3"


@pytest.mark.cpu
def test_always_compile_skips_the_cache(tmp_path, monkeypatch):
    add[1](X, X, out := np.zeros_like(X), 100)
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    asc2.jit(always_compile=True, vf_fusion=True)(add.python)[1](X, out.copy(), out, 100)
    assert not list(tmp_path.iterdir()) and np.array_equal(out, 3 * X)
    asc2.jit(add.python)[1](X, X, out, 100)
    assert list(tmp_path.iterdir())


def test_threads_get_their_own_results_and_failures():
    def work(size):
        out = np.zeros(100, "f4")
        try:
            add[4](X, X, out, size)
        except ValueError as error:
            return size > 100 and f"has {size} elements" in str(error)
        return size <= 100 and np.array_equal(out[:size], 2 * X[:size]) and not out[size:].any()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [*range(200)] * 3))


@pytest.mark.cpu
def test_only_what_needs_storage_gets_it():
    out = np.zeros_like(X)
    assert "scratch: 0 bytes for each thread\nstorage: none" in add.explain(X, X, out, 100, 65536)
    assert "overwritten before its last use" in add.explain(out, X, out, 100, 65536)
    text = kernel_from("""
    def kernel(x):
        x = asc2.global_tensor(x, [100])
        asc2.copy_out(asc2.softmax(asc2.copy_in(x, [0], [4096]) * 2), x, [0])
    """).explain(out)
    stored = [line.split()[0] for line in text.partition("storage:")[2].splitlines() if ": it" in line]
    assert Counter(stored) == {"float32[4096]": 1, "float32[1]": 2}


@pytest.mark.cpu
@pytest.mark.usefixtures("mode")
def test_live_tiles_must_fit_the_chip():
    out = R.zeros(100)
    add[1](X, X, out, 100, 16384)
    np.testing.assert_array_equal(out, 2 * X)
    with pytest.raises(RuntimeError, match="need 196620 bytes of UB, but ascend910b has 196608") as caught:
        add[1](X, X, out, 100, 16385)
    assert str(caught.value).count("65540 bytes: float32[16385] from line") == 3
    add[1](X, X, X.copy(), 100, 16384)
    R.set_current_device("npu1")
    with pytest.raises(RuntimeError, match="npu1 has 65536"):
        add[1](X, X, X.copy(), 100, 16384)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("body", "peak"),
    [
        ("t = asc2.zeros([8])\nfor _ in asc2.static_range(9):\n  t = t + 1", "UB: 64 "),
        ("t = asc2.zeros([8])\nu = t.reshape(2, 4)[1]\nv = asc2.zeros([4]) + 1\nu + v", "UB: 64 "),
        ("w = asc2.zeros([8])\nfor _ in range(n):\n  w + 1\n  asc2.zeros([16])", "UB: 96 "),
        ("t = asc2.zeros([8])\nfor _ in range(n):\n  t = t + 1\nt.sum()", "UB: 64 "),
        ("asc2.softmax(asc2.zeros([8]))", "UB: 64 "),
        (
            "a = asc2.zeros_acc([4, 4])\nfor _ in range(n):\n"
            "  a = asc2.matmul_acc(a, asc2.zeros([4, 1], location=L0A), asc2.zeros([1, 4], location=L0B))",
            "L0C: 64 ",
        ),
    ],
)
def test_what_counts_as_live(body, peak):
    assert peak in kernel_from("def kernel(n):\n " + body.replace("\n", "\n ")).explain(1)


def test_debugging_keeps_the_check_of_capacity():
    source = "def kernel(x):\n import pdb\n print(f'{asc2.block_idx()}')\n pdb.set_trace()\n asc2.zeros([10**6])"
    with pytest.raises(RuntimeError, match="need 4000000 bytes"):
        kernel_from(source, interpret=True)[1](R.zeros(1))


@pytest.mark.cpu
def test_only_written_tensors_are_pulled_again():
    x, out = R.tensor(X), R.zeros(100)
    for _ in range(2):
        add[2](x, x, out, 100)
        np.testing.assert_array_equal(out.numpy(), 2 * x.numpy())
    assert [each.storage.stats.bytes_from_device for each in (x, out)] == [400, 800]


def test_an_exported_kernel_follows_its_instructions_and_traces_its_copies(tmp_path):
    trace = R.TraceConfig(4096, tmp_path / "trace.txt")
    kernel = add[3].export_npu(tmp_path, X, X, X, 100, trace_config=trace)
    x = R.tensor(X)
    kernel(x, x, x)
    np.testing.assert_array_equal(x, 2 * X)
    slices = [event for event in trace.trace_to_json()["traceEvents"] if "dur" in event]
    assert Counter(event["name"] for event in slices) == {"kernel 0": 3, "copy_in": 14, "copy_out": 7}
    assert sum(event["args"]["bytes"] for event in slices if event["name"] == "copy_out") == 400

    printed = python(f"""
        from tilery.runtime import NPUKernel, ones, zeros
        NPUKernel({str(kernel.xclbin_path)!r}, {str(kernel.insts_path)!r})(ones(100), ones(100), out := zeros(100))
        print(out.numpy().sum())
        """)
    assert printed == "200.0"

    kernel, args = replace(kernel, trace_config=None), [R.ones(100), R.ones(100), R.zeros(100)]
    kernel.insts_path.write_bytes(encode([Launch((0, 1, 2), 5, (7,))]))
    kernel(*args)
    assert args[2].numpy().sum() == 14
    kernel.insts_path.write_bytes(encode([Launch((0, 1, 2), 5, (101,))]))
    with pytest.raises(R.HostRuntimeError, match="101 elements"):
        kernel(*args)
    assert not kernel(*args, fail_on_error=False)[1].is_success()
