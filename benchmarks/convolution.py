"""Convolutions with constant weights, against torch in channels-last."""

from functools import partial

import torch
import torch.nn.functional as F

import tilery
import tilery.op as O
from benchmarks.report import Contest, compare, graph_of, random

# Every distinct convolution of ResNet-50: input side, channels, filters, window, stride.
RESNET50 = [
    *[(224, 3, 64, 7, 2), (56, 64, 64, 1, 1), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (56, 256, 64, 1, 1)],
    *[(56, 256, 128, 1, 1), (56, 128, 128, 3, 2), (28, 128, 512, 1, 1), (56, 256, 512, 1, 2)],
    *[(28, 512, 128, 1, 1), (28, 128, 128, 3, 1), (28, 512, 256, 1, 1), (28, 256, 256, 3, 2)],
    *[(14, 256, 1024, 1, 1), (28, 512, 1024, 1, 2), (14, 1024, 256, 1, 1), (14, 256, 256, 3, 1)],
    *[(14, 1024, 512, 1, 1), (14, 512, 512, 3, 2), (7, 512, 2048, 1, 1), (14, 1024, 2048, 1, 2)],
    *[(7, 2048, 512, 1, 1), (7, 512, 512, 3, 1)],
]


def convolution(
    side: int, channels: int, filters: int, window: int, stride: int, groups: int = 1, batch: int = 1
) -> Contest:
    x, w = random(batch, side, side, channels), random(window, window, channels // groups, filters)
    module = tilery.compile(graph_of(lambda x: O.conv2d(x, O.constant(w), stride, window // 2, groups=groups), x))
    image = torch.from_numpy(x).permute(0, 3, 1, 2)
    weights = torch.from_numpy(w).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    peers = {"torch": lambda: F.conv2d(image, weights, None, stride, window // 2, groups=groups).permute(0, 2, 3, 1)}
    name = f"{window}×{window}/{stride} {side}² {channels}→{filters}"
    name += f" in {groups} groups" * (groups > 1) + f", batch {batch}" * (batch > 1)
    return Contest(name, partial(module, x), peers, 2 * module(x).size * w.size // filters)


def resnet50() -> None:
    compare("ResNet-50's convolutions", lambda: (convolution(*layer) for layer in RESNET50))
