"""The other access patterns that have default schedules, against torch. Convolutions have more peers."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import tilery
import tilery.op as O
from benchmarks.convolution import convolution
from benchmarks.report import Contest, compare, graph_of, random


def _contest(
    name: str, ours: Callable[..., object], theirs: Callable[..., object], *shapes: tuple[int, ...]
) -> Contest:
    arrays = [random(*shape) for shape in shapes]
    module = tilery.compile(graph_of(ours, *arrays))
    return Contest(name, partial(module, *arrays), {"torch": partial(theirs, *map(torch.from_numpy, arrays))})


def _einsum(spec: str, *shapes: tuple[int, ...]) -> Contest:
    name = f"{spec} " + " ".join("×".join(map(str, shape)) for shape in shapes)
    return _contest(name, partial(O.einsum, spec), partial(torch.einsum, spec), *shapes)


def _softmax(x):
    weights = O.exp(x - O.max(x, -1, keepdims=True))
    return weights / O.sum(weights, -1, keepdims=True)


def _contests() -> Iterator[Contest]:
    yield _einsum("bik,bkj->bij", (12, 128, 128), (12, 128, 64))
    yield _einsum("bik,bjk->bij", (12, 128, 64), (12, 128, 64))
    yield _einsum("ik,jk->ij", (512, 768), (768, 768))
    yield _einsum("ik,jk->ij", (64, 768), (3072, 768))
    yield _einsum("ik,jk->ij", (8, 768), (3072, 768))
    yield _einsum("ki,kj->ij", (512, 768), (512, 768))
    yield _einsum("ik,kj->ij", (4096, 512), (512, 4))
    yield _einsum("ik,k->i", (4096, 1024), (1024,))
    yield convolution(112, 32, 32, 3, 1, groups=32)
    yield convolution(56, 144, 144, 3, 2, groups=144)
    yield convolution(14, 576, 576, 5, 1, groups=576)
    yield convolution(28, 512, 512, 3, 1, groups=32)
    yield _contest(
        "max pool 3×3/2 112² 64",
        lambda x: O.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1),
        (1, 112, 112, 64),
    )
    yield _contest("add 1000×1000", O.add, torch.add, (1000, 1000), (1000, 1000))
    yield _contest(
        "relu(x*y + b) 1000×1000",
        lambda x, y, b: O.relu(x * y + b),
        lambda x, y, b: (x * y + b).relu(),
        (1000, 1000),
        (1000, 1000),
        (1000,),
    )
    yield _contest("gelu 512×3072", O.gelu, F.gelu, (512, 3072))
    yield _contest("transpose 1021×2048", O.transpose, lambda x: x.T.contiguous(), (1021, 2048))
    for name, axis in (("row sums", 1), ("column sums", 0), ("total", None)):
        yield _contest(f"{name} 2048×1000", partial(O.sum, axis=axis), partial(torch.sum, dim=axis), (2048, 1000))
    yield _contest("row maxima 2048×1000", partial(O.max, axis=1), partial(torch.amax, dim=1), (2048, 1000))
    yield _contest("softmax, spelled out, 1536×128", _softmax, partial(torch.softmax, dim=-1), (1536, 128))


def breadth() -> None:
    compare("Other operators", _contests, rounds=9)
