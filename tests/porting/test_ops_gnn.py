"""Each line of the porting guide's section on ops-gnn."""

import json

import numpy as np
import pytest
import torch
from helpers.harness import python
from helpers.porting import assert_each_line_is_checked, difference
from torch.autograd import gradcheck

from tilery import gnn

pytestmark = pytest.mark.needs("torch")
PROGRAM = """
    import importlib.util, json, threading, time, pytest, torch, tilery.compat
    seen = {"before": [hasattr(torch, "npu"), importlib.util.find_spec("torch_npu") is not None]}
    tilery.compat.install("ops_gnn")
    import ops_gnn, torch_npu
    from ops_gnn.typing import OptTensor
    from torch_npu.npu import Event
    assert torch_npu.npu is torch.npu and OptTensor == torch.Tensor | None and ops_gnn.__version__ == "0.1.0"

    torch.npu.set_device(7)
    src, indptr = torch.tensor([1.0, 5, 2], device="npu:7"), torch.tensor([0, 0, 3]).npu()
    stream, (start, end) = torch.npu.Stream(device="npu"), (Event(enable_timing=True) for _ in range(2))
    stream.wait_stream(torch.npu.current_stream())
    began = time.perf_counter()
    with torch.npu.stream(stream), torch.npu.device(src.device):
        start.record()
        values, positions = tilery.scatter.segment_max_csr(src, indptr)
        values.record_stream(stream)
        stream.record_event(end)
        others = []
        thread = threading.Thread(target=lambda: others.append(torch.npu.current_stream()))
        thread.start(), thread.join()
        seen["streams"] = [torch.npu.current_stream() is stream, others == [torch.npu.default_stream()]]
    seen["streams"] += [stream.query(), end.query(), torch.npu.current_stream() is torch.npu.default_stream()]
    seen["times"] = [start.elapsed_time(end), (time.perf_counter() - began) * 1e3]
    seen["int64"] = [values.tolist(), positions.tolist()]
    seen["legacy"] = ops_gnn.segment_max_csr(src, indptr).tolist()
    seen["devices"] = [torch.npu.device_count(), torch.npu.current_device(), str(values.device), values.data_ptr()]

    pytest.raises(NotImplementedError, torch.Generator, "npu")
    torch.npu.manual_seed(3)
    seen["random"] = torch.rand(2, device="npu").tolist()
    pytest.raises(RuntimeError, torch_npu.npu_fusion_attention, src, src, src, 1, "BSH")
    seen["names"] = [dir(ops_gnn), torch_npu.__all__, dir(torch.npu)]
    print(json.dumps(seen))
"""
LOWEST = float(np.finfo("float32").min)


@pytest.fixture(scope="module")
def seen():
    """What a program sees after `install`. That cannot be undone, so it has a process of its own."""
    return json.loads(python(PROGRAM).splitlines()[-1])


@difference('needs `compat.install("ops_gnn")`')
def test_the_device_comes_with_install(seen):
    assert seen["before"] == [False, False] and seen["devices"][2].startswith("npu")
    for kind in (np.array, torch.tensor):
        assert gnn.segment_csr(kind([1.0, 2]), kind([0, 2])).tolist() == [3]


@difference("Those for point clouds")
def test_the_missing_operators(seen):
    names = {*seen["names"][0]}
    assert names > {"spmm", "scatter", "segment_csr", "gather_coo", "ind2ptr"}
    assert not names & {"fps", "knn", "radius", "nearest", "graclus_cluster", "grid_cluster", "random_walk"}
    assert not names & {"csr_row_wise_sampling", "sddmm_csr", "spspmm", "matrix_exp", "coalesce"}
    assert not names & {"csr_transpose", "index_sort", "_pybind"}


@difference("is always `segment_max_csr_legacy`")
def test_the_two_segment_maxima(seen):
    assert (seen["int64"], seen["legacy"]) == ([[0, 5], [3, 1]], [LOWEST, 5])
    assert gnn.segment_max_csr is gnn.segment_max_csr_legacy
    assert gnn.segment_max_csr(np.float32([1, 5, 2]), np.int64([0, 0, 3])).tolist() == [LOWEST, 5]


@difference("Where ops-gnn's chips disagree")
def test_ties_and_outs():
    src, index = np.array([2.0, 2]), np.array([0, 0])
    assert gnn.scatter_max(src, index)[1].tolist() == gnn.segment_min_coo(src, index)[1].tolist() == [0]
    assert gnn.segment_coo(src, index, np.ones(1)).tolist() == [5]


@difference("Less is refused")
def test_what_only_tilery_takes():
    indptr, indices, x = np.int16([1, 2, 3]), np.int64([0, 1, 0, 0]), np.arange(8, dtype="int8").reshape(2, 2, 2)
    expected = x[::-1].tolist()
    assert gnn.spmm(indptr, indices, x, out=x, rhs=np.ones(9)) is x and x.tolist() == expected
    assert gnn.bspmm(indptr, indices, np.ones((2, 2**20), "float32")).sum() == 2**21


@difference("every float operator has gradients")
@pytest.mark.sample(4)
@pytest.mark.parametrize("name", [name for name in gnn.__all__ if name.startswith(("scatter", "segment", "gather"))])
def test_checks_and_gradients(name):
    groups = torch.tensor([0, 0, 1] if name.startswith("scatter") or "coo" in name else [0, 1, 2, 3])
    function, src = getattr(gnn, name), torch.tensor([1.0, 3, 2], dtype=torch.float64, requires_grad=True)

    def values(x):
        result = function(x, groups)
        return (result[0] if isinstance(result, tuple) else result).nan_to_num()

    assert gradcheck(values, src)
    with pytest.raises(IndexError, match="-1 at position 0"):
        function(src, groups - 1)


@difference("Errors have other words")
def test_the_kinds_of_error():
    x, kinds = np.ones(2), (IndexError, ValueError, TypeError, RuntimeError)
    for call, says, expected in [
        (lambda: gnn.spmm([0, 1], [5], x), "^spmm: indices has 5", [IndexError, ValueError, RuntimeError]),
        (lambda: gnn.spmm([0, 1], [0], x, "copy"), "^spmm: unknown op", [ValueError, TypeError, RuntimeError]),
        (lambda: gnn.ind2ptr([0], -1), "^ind2ptr: num_rows", [ValueError, TypeError, RuntimeError]),
        (lambda: gnn.segment_csr(x, [0, 2], reduce="mul"), "unknown reduce", [ValueError, TypeError]),
    ]:
        with pytest.raises(ValueError, match=says) as caught:
            call()
        assert [kind for kind in kinds if isinstance(caught.value, kind)] == expected


@difference("Streams and events never wait")
def test_streams_and_events(seen):
    between_events, around_them = seen["times"]
    assert seen["streams"] == [True] * 5 and 0 < between_events < around_them


@difference("All eight devices")
def test_one_emulator(seen):
    assert seen["devices"] == [8, 7, "npu:0", 0]
    assert seen["random"] == torch.rand(2, generator=torch.Generator().manual_seed(3)).tolist()


@difference("`torch_npu` has only `npu`")
def test_the_missing_parts_of_torch_npu(seen):
    _, package, device = seen["names"]
    assert package == ["npu", "npu_fusion_attention"]
    assert not {"memory_allocated", "get_device_properties"} & {*device}


def test_each_line_is_checked():
    assert_each_line_is_checked("ops-gnn", globals())
