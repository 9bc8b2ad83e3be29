"""A detector's tail, as `benchmarks/detection.py` builds it, against ONNX Runtime."""

import importlib

import pytest
from helpers.harness import assert_matches, no_compilation
from helpers.models import with_onnx_runtime
from helpers.paths import ROOT

import tilery


@pytest.mark.needs("torch")
def test_one_module_finds_the_same_objects_in_scenes_of_any_size(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    detection = importlib.import_module("benchmarks.detection")
    module, counts = tilery.compile(tilery.from_onnx(model := detection.tail())), []
    for scene in ((8400, 1000, 30, (256, 80, 80)), (2100, 300, 4, (256, 40, 48)), (50, 50, 0, (256, 8, 8))):
        inputs = detection.tail_inputs(*scene)
        with no_compilation():
            results = module(*inputs)
        for result, expected in zip(results, with_onnx_runtime(model, *inputs), strict=True):
            assert_matches(result, expected, 1e-4)
        counts.append(len(results[0]))
    assert counts[0] >= 30 > counts[1] > counts[2] == 0
