"""Every public import path, name and signature of the release still works."""

import json
import pickle

import pytest
from helpers.harness import python
from helpers.paths import SAMPLES
from helpers.public_api import public_api

import tilery

RELEASED = json.loads((SAMPLES / "released_api.json").read_text())
MOVED = {
    **{f"tilery.{name}": f"tilery.support.{name}" for name in ["config", "dtypes", "errors", "target"]},
    **{f"tilery.compute{part}": f"tilery.ir.compute{part}" for part in ["", ".access", ".definition", ".evaluate"]},
    "tilery.runtime.timing": "tilery.codegen.loader.timing",
    **{f"tilery.scatter.{name}": f"tilery.sparse.{name}" for name in ["composite", "reductions"]},
    "tilery.interop.torch_npu": "tilery.interop.torch.npu",
}
"""Listed apart from Tilery's own table, so that an entry which is dropped from that is missed."""


def _accepts_the_same_calls(released, current):
    """Parameters may be added if they are optional and move none of the old ones. A required one may get a default."""

    def positional(parameters):
        return [name for kind, name, *_ in parameters if kind.startswith("positional")]

    old_names, old_positions = {name for _, name, *_ in released}, positional(released)
    return (
        positional(current)[: len(old_positions)] == old_positions
        and all(any(each[: len(old)] == old for each in current) for old in released)
        and all(default or kind.startswith("var") for kind, name, *default in current if name not in old_names)
    )


@pytest.mark.needs("torch")
def test_every_released_name_is_there_with_its_parameters():
    current = public_api(former=True)
    assert [name for name in RELEASED if name not in current] == []
    changed = {
        name: current[name]
        for name, parameters in RELEASED.items()
        if parameters is not None and not _accepts_the_same_calls(parameters, current[name] or [])
    }
    assert changed == {}


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        (
            [["positional_or_keyword", "x"], ["positional_or_keyword", "axis", "0"], ["keyword_only", "out", "None"]],
            True,
        ),
        ([["positional_or_keyword", "x"], ["positional_or_keyword", "axis", "0"], ["keyword_only", "out"]], False),
        ([["positional_or_keyword", "x"], ["positional_or_keyword", "axis", "-1"]], False),
        ([["positional_or_keyword", "x"], ["positional_or_keyword", "dim", "0"]], False),
        ([["positional_or_keyword", "x"], ["keyword_only", "axis", "0"]], False),
    ],
)
def test_the_comparison_sees_a_break(current, is_compatible):
    released = [["positional_or_keyword", "x"], ["positional_or_keyword", "axis", "0"]]
    assert _accepts_the_same_calls(released, current) == is_compatible


@pytest.mark.needs("torch")
def test_a_moved_module_is_the_same_object_under_both_names():
    checks = [f"import {old}, {new}; assert {old} is {new}" for old, new in MOVED.items()]
    assert python("\n".join([*checks, "print('same')"])) == "same"


def test_a_moved_module_is_still_an_attribute_and_still_unpickles():
    assert python("import tilery; print(tilery.errors.GraphError is tilery.GraphError)") == "True"
    assert pickle.loads(b"ctilery.errors\nGraphError\n.") is tilery.GraphError
