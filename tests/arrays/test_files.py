"""Safetensors files, against the package that defines the format."""

import copy
import json
import os
import signal
from importlib import import_module

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from helpers.harness import downloaded, graph_of, integers, python
from helpers.tensor_files import entry, file_bytes, random_bits, same_bits

import tilery
import tilery.op as O
from tilery import arrays as A
from tilery.support.dtypes import STORED_DTYPES

SHARED_DTYPES = [name for name in STORED_DTYPES if name != "uint4x32"]
SHAPES = [(3, 5), (), (0, 3), (1,), (2, 1, 4)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def as_torch(array, dtype):
    octets = torch.tensor(list(array.tobytes()), dtype=torch.uint8)
    wanted = getattr(torch, dtype)
    return octets.view(wanted).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=wanted)


@pytest.mark.parametrize("dtype", SHARED_DTYPES)
def test_both_directions_bit_for_bit(path, dtype):
    ours = {str(shape): random_bits(dtype, shape) for shape in SHAPES}
    tensors = {name: as_torch(array, dtype) for name, array in ours.items()}
    import_module("safetensors.torch").save_file(tensors, path, {"by": "them"})
    for mmap in (True, False):
        loaded = A.load(path, mmap)
        assert loaded.metadata == {"by": "them"} and loaded.keys() == ours.keys()
        assert all(same_bits(loaded[name], array) for name, array in ours.items())

    A.save(path, ours, {"by": "us, in 日本語"})
    with safetensors.safe_open(path, "pt") as theirs:
        assert theirs.metadata() == {"by": "us, in 日本語"}
        for name, array in ours.items():
            tensor = theirs.get_tensor(name)
            assert (tensor.dtype, tensor.shape) == (getattr(torch, dtype), array.shape)
            assert not array.size or tensor.reshape(-1).view(torch.uint8).numpy().tobytes() == array.tobytes()


@pytest.mark.sweep
@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"])
def test_published_models(model, path):
    """The ResNet's data start at byte 10,838, so only its saved copy maps."""
    original = downloaded(model)
    expected, loaded = safetensors.numpy.load_file(original), A.load(original)
    assert loaded.keys() == expected.keys()
    assert all(same_bits(loaded[name], array) for name, array in expected.items())
    A.save(path, loaded, loaded.metadata)
    assert all(nd.is_mapped for nd in A.load(path).values() if nd.dims)
    assert all(same_bits(array, expected[name]) for name, array in safetensors.numpy.load_file(path).items())


def test_any_layout_is_saved_in_logical_order(path):
    plain, large = np.arange(6).reshape(2, 3), np.arange(600_000.0).reshape(300, 2000)
    tensors = {
        "fortran": np.asfortranarray(plain),
        "reversed": plain[::-1, ::-2],
        "big endian": plain.astype(">i4"),
        "broadcast": np.broadcast_to(plain, (2, 2, 3)),
        "large": large.T,
        "torch": torch.from_numpy(plain).T,
        "one": plain,
        "same": plain,
    }
    A.save(path, tensors)
    theirs = safetensors.numpy.load_file(path)
    assert theirs["fortran"].tolist() == [[0, 1, 2], [3, 4, 5]]
    for name, array in tensors.items():
        np.testing.assert_array_equal(theirs[name], array)


def test_every_saved_tensor_maps_whatever_precedes_it(path):
    tensors = {dtype: random_bits(dtype, (3,)) for dtype in reversed(STORED_DTYPES)}
    A.save(path, tensors)
    loaded = A.load(path)
    assert list(loaded) == list(tensors)
    assert all(nd.is_mapped and same_bits(nd, tensors[name]) for name, nd in loaded.items())
    assert safetensors.safe_open(path, "np").get_tensor("uint4x32").shape == (3, 4)


def test_a_misaligned_tensor_is_decoded_and_an_unknown_dtype_fails_alone(path):
    header = {"b": entry("F32", [1], 1, 5), "a": entry("U8", [1], 0, 1), "c": entry("F4", [2], 5, 6)}
    path.write_bytes(file_bytes(header, b"\x07" + np.float32(1.5).tobytes() + b"\0"))
    before = A.ingestion_counts()
    loaded = A.load(path)
    assert "c" in loaded and A.ingestion_counts() == before
    assert (loaded["a"][0], loaded["b"][0]) == (7, 1.5)
    assert A.ingestion_counts() == (before[0] + 1, before[1] + 1)
    with pytest.raises(tilery.TensorFileError, match="'c' has the dtype 'F4'"):
        loaded["c"]
    with pytest.raises(TypeError):
        loaded["d"] = loaded["a"]


def test_saving_over_the_file_that_is_mapped(path):
    A.save(path, {"x": np.arange(5000)})
    path.chmod(0o640)
    old = A.load(path)
    A.save(path, {"first": np.ones(3), "x": old["x"]})
    assert same_bits(A.load(path)["x"], np.arange(5000)) and same_bits(old["x"], np.arange(5000))
    assert path.stat().st_mode & 0o777 == 0o640 and list(path.parent.iterdir()) == [path]


def test_a_mapped_array_is_not_copied_by_a_module_or_a_constant(path):
    values = integers((4, 16))
    A.save(path, {"w": values})
    weight = A.load(path)["w"]
    constants = []
    module = tilery.compile(graph_of(lambda x: constants.append(O.constant(weight)) or x * constants[0], values))
    assert np.shares_memory(constants[0].array, weight)
    np.testing.assert_array_equal(module(weight), values * values)
    tilery.compile(graph_of(O.relu, values))(values, out=weight)
    np.testing.assert_array_equal(weight, np.maximum(values, 0))


def test_a_killed_save_leaves_the_old_file_and_the_next_save_its_draft(path):
    A.save(path, {"x": np.arange(3)})
    process = python(
        f"""
        import os, numpy as np, tilery.arrays.writing as files
        write = files.write_payload
        files.write_payload = lambda array, file: (write(array, file), os.kill(os.getpid(), 9))
        files.save({str(path)!r}, {{"x": np.ones(100_000), "y": np.ones(100_000)}})
        """,
        wait=False,
    )
    process.communicate()
    assert process.returncode == -signal.SIGKILL and same_bits(A.load(path)["x"], np.arange(3))
    A.save(path, {"x": np.arange(4)})
    assert list(path.parent.iterdir()) == [path] and same_bits(A.load(path)["x"], np.arange(4))


def test_a_save_without_room_leaves_the_old_file_and_nothing_else(path):
    A.save(path, {"x": np.arange(3)})
    printed = python(f"""
        import resource, numpy as np, tilery.arrays
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        try:
            tilery.arrays.save({str(path)!r}, {{"x": np.ones(100_000)}})
        except OSError as problem:
            print(problem)
        """)
    assert "File too large" in printed and str(path) in printed
    assert list(path.parent.iterdir()) == [path] and same_bits(A.load(path)["x"], np.arange(3))


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"__metadata__": np.ones(1)}, None, "other than"),
        ({1: np.ones(1)}, None, "name is a string"),
        ({"\ud800": np.ones(1)}, None, "valid Unicode"),
        ({"x": np.ones(1, complex)}, None, "tensor 'x': unknown dtype"),
        ({"x": np.ones(1)}, {"step": 3}, "strings to strings"),
        ([np.ones(1)], None, "expected a mapping"),
    ],
)
def test_a_refused_save_writes_nothing(path, tensors, metadata, message):
    with pytest.raises(tilery.ArgumentError, match=message):
        A.save(path, tensors, metadata)
    assert not list(path.parent.iterdir())


def write_shards(folder, count, each=1):
    weight_map = {f"{shard}.{place}": f"part-{shard}.safetensors" for shard in range(count) for place in range(each)}
    for shard in range(count):
        tensors = {f"{shard}.{place}": np.array([shard, place]) for place in range(each)}
        safetensors.numpy.save_file(tensors, folder / f"part-{shard}.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}))
    return index


def test_shards_load_by_index_or_folder_and_through_links(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    index = write_shards(folder, 3, 2)
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    for where in (index, folder):
        loaded = A.load(where)
        assert len(loaded) == 6 and loaded["2.1"].numpy().tolist() == [2, 1]


@pytest.mark.parametrize("mmap", [True, False])
def test_many_tensors_and_shards_need_few_descriptors_and_mappings(tmp_path, mmap):
    write_shards(tmp_path, 200, 50)
    mappings = python(f"""
        import os, resource, tilery.arrays
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        tensors = dict(tilery.arrays.load({str(tmp_path)!r}, {mmap}))
        assert len(tensors) == 10_000 and all(name == "{{}}.{{}}".format(*nd) for name, nd in tensors.items())
        print(open("/proc/self/maps").read().count(".safetensors") if os.path.exists("/proc") else 0)
        """)
    assert int(mappings) <= 200 * mmap


def test_one_shard_of_several_is_no_model(tmp_path):
    A.save(tmp_path / "model-00001-of-00010.safetensors", {"x": np.ones(1)})
    with pytest.raises(tilery.TensorFileError, match="download the rest"):
        A.load(tmp_path)


def test_an_open_file_is_not_copied_and_notices_being_rewritten(path):
    A.save(path, {"x": np.ones(3)})
    loaded = A.load(path, mmap=False)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(loaded)
    path.write_bytes(bytes(999))
    with pytest.raises(tilery.TensorFileError, match="was rewritten"):
        loaded["x"]


def test_a_shard_that_was_closed_and_replaced_is_noticed(tmp_path):
    loaded = A.load(write_shards(tmp_path, 20), mmap=False)
    A.save(tmp_path / "part-19.safetensors", {"19.0": np.array([7, 7])})
    with pytest.raises(tilery.TensorFileError, match="part-19.safetensors was replaced"):
        loaded["19.0"]


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"0.0": "../part-0.safetensors"}, "inside the index's folder"),
        ({"0.0": os.devnull}, "inside the index's folder"),
        ({"0.0": "absent.safetensors"}, "absent.safetensors cannot be opened"),
        ({"other": "part-0.safetensors"}, "'other' in .* which does not have it"),
        (["part-0.safetensors"], "no index"),
    ],
)
def test_a_wrong_index(tmp_path, weight_map, message):
    write_shards(tmp_path, 1).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(tilery.TensorFileError, match=f"index.json: .*{message}"):
        A.load(tmp_path)
