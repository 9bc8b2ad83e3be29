"""MLIR-AIE's keywords, and each line of the porting guide's section on it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from inspect import signature

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers.harness import graph_of
from helpers.porting import assert_each_line_is_checked, difference

import tilery
from tilery import runtime as R
from tilery.runtime import arguments
from tilery.runtime.instructions import Launch, encode

X = np.arange(32, dtype=np.int32)


@pytest.fixture(scope="module")
def increment():
    return tilery.compile(graph_of(lambda x: x + 1, X, name="increment"), device=R.from_name("npu"))


@pytest.fixture
def kernel(increment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return increment.export_npu(tmp_path)


@pytest.fixture
def args():
    return [R.tensor(X, device="cpu"), R.zeros(32, dtype="int32")]


@pytest.mark.parametrize("spelling", [0, -1], ids=["original", "released"])
def test_both_spellings_of_each_keyword(kernel, args, spelling):
    def call(function, **keywords):
        """A keyword is written as `original__released`."""
        assert {name.split("__")[0] for name in keywords} <= {*signature(function).parameters}
        return function(**{name.split("__")[spelling]: value for name, value in keywords.items()})

    emulator, config, words = R.Emulator(), R.TraceConfig(8), np.fromfile(kernel.insts_path, "<u4").tolist()
    handle = call(emulator.load, npu_kernel__kernel=kernel)
    assert call(emulator.run, kernel_handle__handle=handle, args=args).is_success()
    assert call(emulator.load_and_run, npu_kernel__kernel=kernel, run_args=args)[0] is handle
    assert call(emulator.run_test, npu_kernel__kernel=kernel, io_args=args, ref={1: X + 1}) == 0
    call(emulator.evict_context, xclbin_path__path=kernel.xclbin_path)
    assert emulator.load(kernel) is not handle
    for read in (emulator.read_insts, emulator.read_insts_binary):
        assert call(read, insts_path__path=kernel.insts_path).tolist() == words
    call(emulator.prepare_args_for_trace, args=args, trace_config__config=config)[-1].fill_(1)
    trace, ctrl = call(emulator.extract_trace_from_args, args=args, trace_config__config=config)
    call(emulator.process_trace, trace_buffer__trace=trace, ctrl_buffer__ctrl=ctrl, trace_config__config=config)
    assert config.read_trace().tolist() == [0x01010101] * 2
    assert call(args[1].to, target_device__device="cpu").device == "cpu"
    assert call(R.NpuTensor.from_torch, torch_tensor__tensor=torch.ones(1, requires_grad=True))[0] == 1
    assert call(R.full, size=1, fill_value__value=3)[0] == call(R.tensor, shape_or_data__data=[3])[0] == 3
    assert call(R.bfloat16_safe_allclose, dtype="int32", arr1__a=X, arr2__b=X)


@difference("a vendor's xclbin is refused")
def test_the_kernels_are_tilerys(kernel, args, tmp_path):
    (tmp_path / "final.xclbin").write_bytes(b"xclbin2\0" + bytes(999))
    with pytest.raises(R.HostRuntimeError, match="vendor's xclbin"):
        R.NPUKernel("final.xclbin", kernel.insts_path)(*args)
    R.NPUKernel(kernel.xclbin_path, kernel.insts_path)(*args)
    assert isinstance(R.default_runtime(), R.Emulator) and args[1][3] == 4


@difference("Only the host runtime is here")
def test_what_is_missing():
    missing = {"jit", "ObjectFifo", "Worker", "run_design_cli", "XRTTensor", "CachedXRTRuntime"}
    missing |= {"DEFAULT_TENSOR_CLASS", "has_xrt", "parse_trace"}
    assert not missing & {*dir(R), *dir(arguments)} and hasattr(tilery.Scheduler, "distribute")


@difference("Errors have other words")
def test_the_kinds_of_error():
    with pytest.raises(ValueError, match="whole number of bytes") as caught:
        R.zeros(16).subview(1.5, 1)
    assert isinstance(caught.value, TypeError) and issubclass(R.HostRuntimeError, RuntimeError)


@difference("The third argument of `NPUKernel`")
def test_a_kernels_arguments(kernel, args):
    files = kernel.xclbin_path, kernel.insts_path
    assert R.NPUKernel(*files).kernel_name is None
    for name in (None, "MLIR_AIE", "increment"):
        assert R.NPUKernel(*files, name, device_index=0)(*args)[1].is_success()
    assert not {"elf_path", "dispatch_params"} & {*signature(R.NPUKernel).parameters}


@difference("means the default profile")
def test_device_names():
    assert R.from_name("npu").name == "ascend910b"
    options = Namespace(dev="npu2")
    assert R.from_name("npu2").cols == arguments.device_from_args(options).cols == 8
    assert R.from_name("npu2", n_cols=1) == arguments.device_from_args(options, n_cols="auto") == R.NPU2Col1()


@difference("is None until one is set")
def test_the_current_device():
    assert R.get_current_device() is None and R.get_current_device(probe_runtime=True).name == "ascend910b"
    R.set_current_device(R.NPU1())
    assert R.get_current_device() == R.get_current_device(probe_runtime=True) == R.NPU1()


@difference("does not require `--xclbin`")
def test_the_defaults_of_the_options():
    options = arguments.add_runtime_args(ArgumentParser()).parse_args([])
    assert (options.xclbin, options.instr, options.kernel, "ddr_id" in options) == (None, None, None, False)
    assert "trace_size" not in options
    assert arguments.add_runtime_args(ArgumentParser(), with_trace=True).parse_args(["-t", "64"]).trace_size == 64


@difference("never share memory")
@pytest.mark.parametrize(
    "raw",
    [
        lambda tensor: tensor.data,
        R.NpuTensor.numpy,
        pytest.param(R.NpuTensor.to_torch, marks=pytest.mark.needs("torch")),
    ],
)
@pytest.mark.parametrize("notice", ["dispatch", "pull"])
def test_a_raw_write_is_stale_on_the_device_and_caught_on_request(increment, monkeypatch, raw, notice):
    unchecked = R.zeros(32, dtype="int32")
    raw(unchecked)[3] = -1
    assert increment(unchecked)[3] == 1
    unchecked.device = "cpu"
    assert increment(unchecked)[3] == 0
    monkeypatch.setenv("TILERY_CHECK", "1")
    tensor = increment(R.arange(32, dtype="int32"))
    tensor[:2] += 1
    raw(tensor.to("npu"))[3:5] = -1
    with pytest.raises(R.HostRuntimeError, match=r"bytes \[12, 20\)"):
        increment(tensor) if notice == "dispatch" else tensor.numpy()
    assert tensor[3] == 4


@difference("is a copy, not a view")
def test_a_slice():
    tensor = R.ones(4, device="cpu")
    tensor[:2][0] = 5
    assert tensor[0] == 1


@difference("block that raises keeps what it has written")
def test_a_borrow_ends_read_only_and_loses_no_write(increment):
    tensor = R.zeros(32, dtype="int32")
    with pytest.raises(KeyError), tensor.mutate() as array:
        array[0] = 1
        assert increment(tensor)[0] == 2
        with pytest.raises(R.HostRuntimeError, match="inside its mutate"):
            increment(tensor, out=tensor)
        array[1] = 7
        raise KeyError
    assert tensor.device == "cpu" and not array.flags.writeable and increment(tensor)[:2].tolist() == [2, 8]


@difference("Data keeps its dtype")
def test_the_dtype_of_data():
    assert R.CPUOnlyTensor([1.5]).numpy().tolist() == [1.5]
    np.testing.assert_array_equal(R.tensor(X, dtype=np.float32).numpy(), X.astype(np.float32), strict=True)


@difference("an integer dtype cannot hold")
def test_no_value_is_truncated_or_wraps():
    for mistake in (lambda: R.full(1, 1.5, dtype="uint8"), lambda: R.arange(300, dtype="uint8")):
        with pytest.raises(ValueError, match="uint8"):
            mistake()


@difference("Every factory leaves its tensor")
def test_factories():
    assert {make(2).device for make in (R.zeros, R.ones, R.rand, R.arange)} == {"npu"}
    out = R.zeros(2, dtype="int8", device="cpu")
    assert R.ones(out=out) is out and (out.device, out.numpy().tolist()) == ("cpu", [1, 1])
    assert R.rand().shape == ()


@difference("A seed gives other numbers")
def test_seeds(monkeypatch):
    seeded = np.random.default_rng
    assert R.randint(0, 99, (8,), generator=seeded(1)).numpy().tolist() == seeded(1).integers(0, 99, 8).tolist()
    assert not np.allclose(R.rand(8, generator=seeded(1)), seeded(1).uniform(size=8))
    monkeypatch.setattr(np.random, "randint", np.random.RandomState(1).randint)
    assert R.randint(0, 99, (8,)).numpy().tolist() != np.random.RandomState(1).randint(0, 99, 8).tolist()


@difference("Another back end implements")
def test_a_transport_of_ones_own():
    class Negating(R.Transport):
        def push(self, host, offset):
            self.memory = ~host

        def pull(self, host, offset):
            host[:] = self.memory

    class OwnTensor(R.NpuTensor):
        make_transport = classmethod(lambda cls, nbytes: Negating())

    tensor = OwnTensor(np.int8([1, 2]))
    assert tensor.numpy().tolist() == [-2, -3]
    assert not {"coherence", "host_bytes", "sync_to_device"} & {*dir(tensor.storage)}


@difference("A run checks the count")
@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([], "takes 2 buffers"),
        ([R.zeros(32)], "dtype int32"),
        ([R.zeros(31, dtype="int32")], "size 32"),
        ([X], "must be an NpuTensor"),
        ([R.CPUOnlyTensor(X)], "got CPUOnlyTensor"),
    ],
)
def test_a_rejected_run_changes_no_tensor(kernel, args, others, message):
    with pytest.raises(R.HostRuntimeError, match=message):
        kernel(args[0], *others)
    assert (args[0].device, args[0].storage.stats.transfers) == ("cpu", 0)


@difference("its other options to `load`")
def test_where_options_go(kernel, args, caplog):
    class Recording(R.Emulator):
        def load(self, npu_kernel, **options):
            given.append(options)
            return super().load(npu_kernel, **options)

        def run(self, kernel_handle, args, priority=0, **options):
            given.append({"priority": priority, **options})
            return super().run(kernel_handle, args, **options)

    given, for_run = [], {"priority": 1, "fail_on_error": False, "only_if_loaded": True, "trace_config": None}
    assert Recording().load_and_run(kernel, args, retry=False, colour="red", **for_run)[1].is_success()
    assert given == [{"retry": False, "colour": "red"}, for_run]
    assert caplog.messages == ["load: the emulator ignores the options colour"]


@difference("`run_test` returns 1")
def test_a_test_that_cannot_run(kernel, args):
    assert R.default_runtime().run_test(replace(kernel, xclbin_path="absent"), args, {}) == 1
    assert R.default_runtime().run_test(kernel, args[:1], {}) == 1


@difference("counts the elements that differ")
def test_verification(args):
    assert R.HostRuntime.verify_results(args, {1: X}) == 31 and args[1].device == "npu"


@difference("Comparisons have MLIR-AIE's tolerances")
@pytest.mark.parametrize(
    ("dtype", "first", "second", "is_close"),
    [
        ("float32", 0, 9e-6, False),
        ("float32", 1, 1 + 9e-6, True),
        ("float32", np.nan, np.nan, True),
        ("float16", 1 + 2 / 1024, 1, True),
        ("float16", 1 + 3 / 1024, 1, False),
        (ml_dtypes.bfloat16, 1 + 2 / 128, 1, True),
        (ml_dtypes.bfloat16, 0, 9e-6, False),
        (ml_dtypes.bfloat16, 1e5, 2e5, False),
        ("int32", 2**30, 2**30 + 1, False),
    ],
)
def test_tolerances(dtype, first, second, is_close):
    assert R.bfloat16_safe_allclose(dtype, np.array([first], dtype), np.array([second], dtype)) == is_close


@difference("leaves the caller's list alone")
def test_an_argument_that_is_read_and_written_survives_carrying_the_trace(tmp_path):
    config = R.TraceConfig(64, tmp_path / "trace.txt", reuse_output_buffer=True)
    kernel = tilery.compile(graph_of(lambda x: x + 1, np.zeros(3, np.uint8))).export_npu(tmp_path, config)
    kernel.insts_path.write_bytes(encode([Launch((0, 0))] * 2))
    args = [tensor := R.arange(3, dtype="uint8")]
    R.default_runtime().load_and_run(kernel, args)
    assert args == [tensor] and tensor.device == "npu" and tensor.numpy().tolist() == [2, 3, 4]
    assert [event["name"] for event in config.trace_to_json()["traceEvents"]][1:] == ["kernel 0"] * 2
    with pytest.raises(R.HostRuntimeError, match="dtype uint8"):
        kernel(R.zeros(3, dtype="int8"))
    with pytest.raises(ValueError, match="exclude each other"):
        config.enable_ctrl_pkts = True


@difference("Tilery's own events")
def test_a_timeline_needs_no_design(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = R.TraceConfig(32)
    config.write_trace([1, 0, 1000, 0, 2, 0, 4000, 0])
    timeline = config.trace_to_json("design.mlir")
    assert timeline["traceEvents"][-1]["dur"] == 3 and not (tmp_path / "design.mlir").exists()
    config.trace_to_json(mlir_file=config.physical_mlir_path, output_name="named.json")
    assert [json.loads((tmp_path / name).read_text()) for name in ("trace.json", "named.json")] == [timeline] * 2


@difference("keeps its trailing zeros")
def test_words_come_back_as_they_were_written(tmp_path):
    config = R.TraceConfig(16, tmp_path / "words")
    for words in ([0, 0xFFFFFFFF, 10, 0], []):
        config.write_trace(words)
        assert config.read_trace().tolist() == words
    with pytest.raises(ValueError, match="multiple of 4"):
        R.TraceConfig(6)


def test_each_line_is_checked():
    assert_each_line_is_checked("MLIR-AIE", globals())
