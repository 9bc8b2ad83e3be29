"""Runs torch's own samples of its operators (`op_db`) through the back end, against eager mode.

Run as a script, it surveys every operator, prints the counts that the manual gives, and writes the list that CI checks.
"""

import json
import random
import re
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

from tilery.interop.aten import backend, parts  # noqa: F401 (importing the first fills the table)
from tilery.interop.aten.table import OPERATORS

PINNED = Path(__file__).parents[1] / "data" / "torch_samples.json"
"""For each entry of the table: samples that use it, each as an operator of `op_db`, a dtype and a number."""
SURVEYED = {"float32": 5, "bfloat16": 1, "int64": 1}
"""How many samples of each operator, by dtype."""
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-7}
UNWRAPPED = {"nn.functional.scaled_dot_product_attention": torch.nn.functional.scaled_dot_product_attention}
"""`op_db` sets the seed around it, which Dynamo cannot trace."""
UNPREDICTABLE = re.compile(
    r"empty|rand|dropout|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential|geometric|rrelu|fractional"
    r"|lowrank|resize_|jiterator"
)
"""Their results are random or uninitialised."""


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {each.full_name: each for each in op_db if not UNPREDICTABLE.search(each.full_name)}


def samples(name, dtype, count):
    """Some of an operator's samples, the same each time."""
    info, dtype = operators()[name], getattr(torch, dtype)
    if dtype not in info.supported_dtypes("cpu"):
        return []
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") and dtype.is_floating_point
    every = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    every = [each for each in every if not each.kwargs.get("dropout_p")]
    random.Random(name).shuffle(every)
    return every[:count]


def _results_and_gradients(function, tensors):
    torch.manual_seed(0)
    leaves = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
    results = pytree.tree_leaves(function(*leaves))
    wanted = [each for each in leaves if each.requires_grad]
    ends = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    if not wanted or not ends:
        return results, []
    weights = [torch.randn(each.shape).to(each.dtype) for each in ends]
    return results, torch.autograd.grad(ends, wanted, weights, allow_unused=True, materialize_grads=True)


def check(name, sample, compiler="tilery", **options):
    """Raises unless the compiled sample equals the eager one. Returns the table's entries used, and the warnings."""
    flat, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, each in enumerate(flat) if isinstance(each, torch.Tensor)]
    operator, used, translated = UNWRAPPED.get(name, operators()[name].op), set(), parts.translated

    def function(*tensors):
        given = list(flat)
        for place, tensor in zip(places, tensors, strict=True):
            given[place] = tensor
        first, rest, keywords = pytree.tree_unflatten(given, structure)
        return operator(first, *rest, **keywords)

    def noting(node, *rest):
        names = str(node.target), str(getattr(node.target, "overloadpacket", ""))
        used.update([each for each in names if each in OPERATORS][:1])
        return translated(node, *rest)

    tensors = [flat[place] for place in places]
    torch._dynamo.reset()
    with warnings.catch_warnings(record=True) as caught, patch.object(parts, "translated", noting):
        warnings.simplefilter("always")
        expected = _results_and_gradients(function, tensors)
        actual = _results_and_gradients(torch.compile(function, backend=compiler, **options), tensors)
    for own, wanted in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        coarsest = max(TOLERANCES.get(getattr(each, "dtype", None), 0) for each in (wanted, *tensors))
        scale = 1
        if isinstance(wanted, torch.Tensor) and wanted.is_floating_point() and wanted.layout == torch.strided:
            scale = float(wanted.detach().double().nan_to_num(0, 0, 0).abs().sum() / max(1, wanted.numel())) + 1
        torch.testing.assert_close(own, wanted, rtol=coarsest, atol=coarsest * scale, equal_nan=True)
    return used, [str(each.message) for each in caught if str(each.message).startswith("Tilery leaves")]


def _survey(name):
    """For each sample: where it is, how it went, and the entries that it used."""
    torch.set_num_threads(1)
    found = []
    for dtype, count in SURVEYED.items():
        for number, sample in enumerate(samples(name, dtype, count * (4 if name in UNWRAPPED else 1))):
            try:
                used, warned = check(name, sample)
                outcome = "right, with a fallback" if warned else "right" if used else "right, with nothing to compile"
            except Exception:
                used, outcome = (), "WRONG" if _passes_without_tilery(name, sample) else "torch.compile itself fails"
            found.append(((name, dtype, number), outcome, used))
    return found


def _passes_without_tilery(name, sample):
    try:
        check(name, sample, "aot_eager")
    except Exception:
        return False
    return True


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        results = [each for found in pool.map(_survey, operators()) for each in found]
    print(len(operators()), "operators:", dict(Counter(outcome for _, outcome, _ in results)))
    print("wrong:", [place for place, outcome, _ in results if outcome == "WRONG"])
    users = {entry: [place for place, _, used in results if entry in used] for entry in sorted(OPERATORS)}
    chosen = {entry: random.Random(entry).sample(places, min(3, len(places))) for entry, places in users.items()}
    lines = [f" {json.dumps(entry)}: {json.dumps(places)}" for entry, places in chosen.items() if places]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
