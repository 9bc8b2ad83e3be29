"""The torch.compile back end, against the faster of eager mode and Inductor."""

import copy
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from rich.table import Table
from torch import Tensor, nn
from torch._inductor import config as inductor_config

from benchmarks.report import Call, Contest, compare, console
from benchmarks.torch_models import INFERENCE, TRAINING, Example

STEPS = 50
_first_calls: dict[str, dict[str, float]] = {}
"""For each model, the seconds until each compiler's first result."""


@contextmanager
def _empty_caches() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, TILERY_CACHE_DIR=f"{folder}/tilery", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor"),
    ):
        yield


def _contestants(name: str, example: Example, call_of: Callable[..., Call], *, freezing: bool) -> dict[str, Call]:
    """Each has its own copy of the model, and has been called once."""
    torch.compiler.reset()
    (model, inputs), calls, seconds = example, {}, {}
    for kind in ("tilery", "inductor", "eager", *["channels-last"] * any(each.ndim == 4 for each in inputs)):
        own, given = copy.deepcopy(model), inputs
        if kind == "channels-last":
            own = own.to(memory_format=torch.channels_last)
            given = [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in inputs]
        elif kind != "eager":
            own = torch.compile(
                own, backend=kind, fullgraph=True, options={"fallback": False} if kind == "tilery" else None
            )
        calls[kind], start = call_of(own, given), time.perf_counter()
        with inductor_config.patch(freezing=freezing and kind == "inductor"):
            calls[kind]()
        seconds[kind] = time.perf_counter() - start
    _first_calls.setdefault(name, seconds)
    return calls


def _print_first_calls() -> None:
    table = Table("model", "Tilery s", "Inductor s", "ratio", title="The first result, with empty caches")
    for name, seconds in _first_calls.items():
        own, peer = seconds["tilery"], seconds["inductor"]
        table.add_row(name, f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}")
    console.print(table)
    _first_calls.clear()


def _prediction(model: nn.Module, inputs: tuple[Tensor, ...]) -> Call:
    return torch.no_grad()(partial(model, *inputs))


def _inference_contests() -> Iterator[Contest]:
    for name, make in INFERENCE.items():
        torch.manual_seed(0)
        model, inputs = make()
        calls = _contestants(name, (model.eval(), inputs), _prediction, freezing=True)
        yield Contest(name, calls.pop("tilery"), calls, tolerance=1e-3)


def inference() -> None:
    with _empty_caches():
        compare("torch.compile, inference", _inference_contests, rounds=7)
    _print_first_calls()


def _training_step(model: nn.Module, inputs: tuple[Tensor, ...]) -> Call:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step() -> Tensor:
        optimiser.zero_grad()
        (loss := model(*inputs)).backward()
        optimiser.step()
        return loss.detach()

    return step


def _print_drift(name: str, calls: dict[str, Call]) -> None:
    losses = {kind: torch.stack([call() for _ in range(STEPS)]) for kind, call in calls.items()}
    expected = losses.pop("eager")
    drifts = ", ".join(f"{kind} {(each / expected - 1).abs().max():.1e}" for kind, each in losses.items())
    console.print(
        f"{name}: over {STEPS} steps the loss goes from {expected[0]:.3f} to {expected[-1]:.3f}; it drifts by {drifts}"
    )


def _training_contests() -> Iterator[Contest]:
    for name, make in TRAINING.items():
        torch.manual_seed(0)
        calls = _contestants(name, make(), _training_step, freezing=False)
        if torch.get_num_threads() > 1:
            _print_drift(name, calls)
        yield Contest(name, calls.pop("tilery"), calls, tolerance=1e-2)


def training() -> None:
    with _empty_caches():
        compare("torch.compile, a training step", _training_contests, rounds=7)
    _print_first_calls()


def _call_contests() -> Iterator[Contest]:
    torch.compiler.reset()
    x, y, b = (torch.randn(1000) for _ in range(3))
    own = torch.compile(lambda x, y, b: torch.relu(x * y + b), backend="tilery")
    peer = torch.compile(lambda x, y, b: torch.relu(x * y + b))
    yield Contest("relu(x * y + b)", partial(own, x, y, b), {"inductor": partial(peer, x, y, b)})


def calls() -> None:
    compare("torch.compile, 1,000 elements", _call_contests, rounds=31)
