"""torch's own samples, values and gradients, for each entry of the table. See `helpers.torch_samples`."""

import json

import pytest
from helpers import torch_samples

from tilery.interop.aten.table import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore")
PINNED = json.loads(torch_samples.PINNED.read_text())
WITHOUT_SAMPLES = ()


def test_every_entry_has_samples():
    assert sorted(OPERATORS.keys() - PINNED.keys()) == sorted(WITHOUT_SAMPLES)


@pytest.mark.sweep
@pytest.mark.parametrize("entry", PINNED)
def test_an_entry(entry):
    for name, dtype, number in PINNED[entry]:
        used, _ = torch_samples.check(name, torch_samples.samples(name, dtype, number + 1)[number])
        assert entry in used
