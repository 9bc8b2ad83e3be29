"""Convolutions with constant weights, against oneDNN and ONNX Runtime.

The weights are packed beforehand, as Tilery's are. Each peer reads and writes the layout that it keeps between a
network's layers, and the fastest peer counts.
"""

from functools import partial

import torch
import torch.nn.functional as F

import tilery
import tilery.op as O
from benchmarks import onnx_runtime
from benchmarks.report import Call, Contest, compare, graph_of, random

Geometry = tuple[list[int], list[int], list[int], int]
"""Padding, strides, dilations and groups, in the order of torch's oneDNN operators."""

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
    module = tilery.compile(graph_of(lambda x: O.conv2d(x, w, stride, window // 2, groups=groups, winograd=True), x))
    image, weights = torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(w).permute(3, 2, 0, 1).contiguous()
    geometry = [window // 2] * 2, [stride] * 2, [1, 1], groups
    node = f"y = Conv<pads={[window // 2] * 4}, strides={[stride] * 2}, group={groups}>(x, w)"
    planes = image.contiguous().numpy()
    with_ort, from_ort = onnx_runtime.blocked_convolution(onnx_runtime.layer(node, planes, w=weights.numpy()), planes)
    peers = {
        "oneDNN": _channels_last(image, weights, geometry),
        "oneDNN blocked": _blocked(image, weights, geometry),
        "ORT": with_ort,
        "torch": _eager(image, weights, geometry),
    }
    layouts = dict.fromkeys(peers, lambda y: y.to_dense().permute(0, 2, 3, 1))
    layouts["ORT"] = lambda y: from_ort(y).transpose(0, 2, 3, 1)
    name = f"{window}×{window}/{stride} {side}² {channels}→{filters}"
    name += f" in {groups} groups" * (groups > 1) + f", batch {batch}" * (batch > 1)
    out = random(*module(x).shape)
    return Contest(name, partial(module, x, out=out), peers, 2 * out.size * w.size // filters, to_our_layout=layouts)


def _channels_last(image: torch.Tensor, weights: torch.Tensor, geometry: Geometry) -> Call:
    """The two operators that torch.compile uses for a frozen model."""
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, image.shape)
    return partial(torch.ops.mkldnn._convolution_pointwise.default, image, packed, None, *geometry, "none", [], "")


def _blocked(image: torch.Tensor, weights: torch.Tensor, geometry: Geometry) -> Call:
    """The operators behind torch.utils.mkldnn, whose tensors stay in oneDNN's own layouts.

    torch packs the weights for the channels-last kernels, so oneDNN reorders them again in each call, as
    ONEDNN_VERBOSE=1 shows. Where the weights are small, this is still oneDNN's fastest mode.
    """
    packed = torch.ops.aten.mkldnn_reorder_conv2d_weight(weights.to_mkldnn(), *geometry)
    source, channels = image.contiguous().to_mkldnn(), image.shape[1]
    if channels > 3:  # a network's first layer reads planes; any other reads the blocks that the layer before wrote
        identity = torch.eye(channels).view(channels, channels, 1, 1).to_mkldnn()
        source = torch.mkldnn_convolution(source, identity, None, [0, 0], [1, 1], [1, 1], 1)
    return partial(torch.mkldnn_convolution, source, packed, None, *geometry)


def _eager(image: torch.Tensor, weights: torch.Tensor, geometry: Geometry) -> Call:
    """It packs in every call, but for some shapes torch has kernels of its own."""
    padding, strides, dilations, groups = geometry
    weights = weights.contiguous(memory_format=torch.channels_last)
    return partial(F.conv2d, image, weights, None, strides, padding, dilations, groups)


def resnet50() -> None:
    for batch in (1, 8):
        compare(
            f"ResNet-50's convolutions at batch {batch}",
            lambda batch=batch: (convolution(*layer, batch=batch) for layer in RESNET50),
            rounds=9,
        )
