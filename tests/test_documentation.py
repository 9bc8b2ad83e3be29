"""Every snippet in the docs runs, and prints what the docs say; so does the pretrained example."""

import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from helpers import snippets
from helpers.harness import needs_tritons_interpreter, skip_outside_ci
from helpers.paths import ROOT

import tilery

PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if "```python" in page.read_text()]
SLOW_PAGES = ("tuning.md", "getting-started.md", "onnx.md")  # they tune, or download a model
MARKS = dict.fromkeys(SLOW_PAGES, pytest.mark.sweep) | {"gpu.md": pytest.mark.gpu}


def marks_of(page):
    needs = [pytest.mark.needs("torch")] * ("import torch" in page.read_text())
    return [*needs, MARKS[page.name]] if page.name in MARKS else needs


@pytest.mark.parametrize("page", [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES])
def test_a_pages_snippets_run_in_order(page, tmp_path, monkeypatch):
    if ".export(" in page.read_text() and not shutil.which("cc"):
        skip_outside_ci("export needs a C toolchain, and cc is not on PATH")
    if page.name == "gpu.md":
        needs_tritons_interpreter()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILERY_TUNING_DB", str(tmp_path / "tuning.sqlite"))
    snippets.follow(page)


def test_the_manual_names_everything_public():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    primitives = [name for name in dir(tilery.Scheduler) if not name.startswith("_")]
    names = [
        *tilery.__all__,
        *tilery.op.__all__,
        *tilery.arrays.__all__,
        *tilery.tile.__all__,
        *tilery.runtime.__all__,
        *tilery.gnn.__all__,
        *tilery.compat.__all__,
        *primitives,
    ]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []


@pytest.mark.parametrize(("name", "says"), [("distributed_matmul", "8 cores"), ("weight_arena", "moved 16,384 bytes")])
def test_the_npu_examples(name, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert says in capsys.readouterr().out


@pytest.mark.needs("torch")
def test_pretrained_resnet_layers_match_torch_on_a_photograph():
    example = runpy.run_path(str(ROOT / "examples" / "resnet_photo.py"))
    try:
        weights = example["download_weights"]()
    except OSError as problem:
        skip_outside_ci(f"the weights of timm/resnet18.a1_in1k cannot be downloaded: {problem}")
    image = example["photograph"]()
    expected = example["with_torch"]({name: torch.from_dlpack(array) for name, array in weights.items()}, image)
    assert expected.max() > 1
    np.testing.assert_allclose(tilery.compile(example["build_graph"](weights))(image), expected, 1e-4, 1e-4)
