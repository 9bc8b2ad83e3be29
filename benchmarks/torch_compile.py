"""The torch.compile back end, against the faster of eager mode and Inductor."""

import copy
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from rich.table import Table
from torch import Tensor, nn
from torch._inductor import config as inductor_config

from benchmarks.report import Call, Contest, compare, console, in_new_process
from benchmarks.torch_models import INFERENCE, TRAINING, Example

STEPS = 50


def _compiled(kind: str, model: nn.Module) -> Callable[..., Tensor]:
    return torch.compile(model, backend=kind, fullgraph=True, options={"fallback": False} if kind == "tilery" else None)


def _started(name: str, kind: str, example: Example) -> Call:
    """One contestant, with its own copy of the model, after its first call."""
    model, inputs = copy.deepcopy(example[0]).train(name in TRAINING), example[1]
    if kind == "channels-last":
        model = model.to(memory_format=torch.channels_last)
        inputs = tuple(
            each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in inputs
        )
    elif kind != "eager":
        model = _compiled(kind, model)
    call = (_training_step if name in TRAINING else _prediction)(model, inputs)
    with inductor_config.patch(freezing=kind == "inductor" and name in INFERENCE):
        call()
    return call


def _example(name: str) -> Example:
    torch.manual_seed(0)
    return (INFERENCE | TRAINING)[name]()


def _contestants(name: str) -> dict[str, Call]:
    torch.compiler.reset()
    example = _example(name)
    has_image = any(each.ndim == 4 for each in example[1])
    return {
        kind: _started(name, kind, example) for kind in ("tilery", "inductor", "eager", *["channels-last"] * has_image)
    }


def seconds_to_first_result(name: str, kind: str) -> float:
    example, start = _example(name), time.perf_counter()
    _started(name, kind, example)
    return time.perf_counter() - start


def _cold(name: str, kind: str) -> float:
    """In a new process. Inductor keeps its caches in the folder for temporary files."""
    code = f"from benchmarks.torch_compile import seconds_to_first_result as f; print(f({name!r}, {kind!r}))"
    with tempfile.TemporaryDirectory() as folder:
        return in_new_process(code, TMPDIR=folder, TORCHINDUCTOR_CACHE_DIR=folder, TILERY_CACHE_DIR=f"{folder}/tilery")[
            0
        ]


def cold_starts() -> None:
    table = Table(
        "model", "Tilery s", "Inductor s", "ratio", title="torch.compile: the first result, with empty caches"
    )
    for name in INFERENCE | TRAINING:
        own, peer = _cold(name, "tilery"), _cold(name, "inductor")
        table.add_row(name, f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}")
    console.print(table)


def _prediction(model: nn.Module, inputs: tuple[Tensor, ...]) -> Call:
    return torch.no_grad()(partial(model, *inputs))


def _inference_contests() -> Iterator[Contest]:
    for name in INFERENCE:
        calls = _contestants(name)
        yield Contest(name, calls.pop("tilery"), calls, tolerance=1e-3)


def inference() -> None:
    compare("torch.compile, inference", _inference_contests, rounds=11)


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
    for name in TRAINING:
        calls = _contestants(name)
        if torch.get_num_threads() > 1:
            _print_drift(name, calls)
        yield Contest(name, calls.pop("tilery"), calls, tolerance=1e-2)


def training() -> None:
    compare("torch.compile, a training step", _training_contests, rounds=11)


def _call_contests() -> Iterator[Contest]:
    torch.compiler.reset()
    x, y, b = (torch.randn(1000) for _ in range(3))
    own = torch.compile(lambda x, y, b: torch.relu(x * y + b), backend="tilery")
    peer = torch.compile(lambda x, y, b: torch.relu(x * y + b))
    yield Contest("relu(x * y + b)", partial(own, x, y, b), {"inductor": partial(peer, x, y, b)})


def calls() -> None:
    compare("torch.compile, 1,000 elements", _call_contests, rounds=31)
