"""What a command works on: a graph file, an ONNX model, or a shorthand such as matmul:509x1000x384."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import tilery.op as O
from tilery import from_onnx
from tilery.backends.validation import random_inputs
from tilery.codegen.loader.parameters import Parameter
from tilery.graph.graph import Graph
from tilery.graph.reader import load_graph
from tilery.graph.types import TensorType
from tilery.support.dtypes import DTYPES, Array, as_dtype
from tilery.support.errors import ArgumentError, brief, choices

NumpyVersion = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    graph: Graph
    numpy: NumpyVersion | None = None
    """The same work as a NumPy user would write it."""
    model_file: str | None = None


def _matmul(dtype: str, m: int, n: int, k: int) -> NumpyVersion:
    O.matmul(O.tensor((m, k), dtype, "A"), O.tensor((k, n), dtype, "B"), name="C")
    return np.matmul


def _batch_matmul(dtype: str, b: int, m: int, n: int, k: int) -> NumpyVersion:
    O.matmul(O.tensor((b, m, k), dtype, "A"), O.tensor((b, k, n), dtype, "B"), name="C")
    return np.matmul


def _linear(dtype: str, m: int, n: int, k: int) -> NumpyVersion:
    weights, bias = _weights(dtype, (k, n), (n,))
    O.add(
        O.matmul(O.tensor((m, k), dtype, "X"), O.constant(weights, "W"), name="C"),
        O.constant(bias, "bias"),
        name="Y",
    )
    return lambda x: x @ weights + bias


def _conv2d(
    dtype: str, n: int, h: int, w: int, c: int, f: int, r: int, s: int, stride: int, padding: int
) -> NumpyVersion:
    image = O.tensor((n, h, w, c), dtype, "X")
    (weights,) = _weights(dtype, (r, s, c, f))
    O.conv2d(image, O.constant(weights, "W"), stride, padding, name="Y")

    def by_unfolding(x: Array) -> Array:
        padded = np.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (r, s), (1, 2))[:, ::stride, ::stride]
        return np.tensordot(windows, weights, ((4, 5, 3), (0, 1, 2)))

    return by_unfolding


def _weights(dtype: str, *shapes: tuple[int, ...]) -> list[Array]:
    """Drawn together, and with another seed than the inputs, so that no array repeats the values of another."""
    for shape in shapes:
        TensorType(shape, dtype)  # refuses a size that is out of range
    return random_inputs([Parameter("weights", as_dtype(dtype), shape) for shape in shapes], seed=1)


@dataclass(frozen=True)
class _Shorthand:
    sizes: str
    build: Callable[..., NumpyVersion]
    options: Mapping[str, int] = field(default_factory=dict)


SHORTHANDS = {
    "matmul": _Shorthand("MxNxK", _matmul),
    "batch_matmul": _Shorthand("BxMxNxK", _batch_matmul),
    "linear": _Shorthand("MxNxK", _linear),
    "conv2d": _Shorthand("NxHxWxCxFxRxS", _conv2d, {"stride": 1, "padding": 0}),
}
FORMS = ", ".join(
    f"{name}:{form.sizes}" + "".join(f"[:{option}={value}]" for option, value in form.options.items())
    for name, form in SHORTHANDS.items()
)


def workload(target: str, shapes: Sequence[str] = (), *, uses_winograd: bool = True) -> Workload:
    """Each of `shapes` is such as pixels=1x3x224x224, or batch=8."""
    name, _, rest = target.partition(":")
    if Path(target).suffix.lower() == ".onnx":
        return Workload(from_onnx(target, dict(map(_named_shape, shapes)), winograd=uses_winograd), model_file=target)
    if shapes:
        raise ArgumentError("--shape is for an .onnx file")
    if Path(target).exists():
        return Workload(load_graph(target))
    if name not in SHORTHANDS:
        raise ArgumentError(f"{brief(target, 300)} is neither a file nor one of the shorthands {FORMS}")
    return _from_shorthand(name, rest)


def _named_shape(text: str) -> tuple[str, int | tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[0-9]{1,18}([x,][0-9]{1,18})*", sizes):
        raise ArgumentError(f"--shape takes INPUT=1x3x224x224 or SYMBOL=8, got {brief(text)}")
    numbers = tuple(map(int, re.split("[x,]", sizes)))
    return name, numbers if len(numbers) > 1 else numbers[0]


def open_sizes(graph: Graph) -> list[str]:
    sizes = (size for node in graph.inputs_nodes for size in node.declared.shape or ())
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))


def _from_shorthand(name: str, text: str) -> Workload:
    form = SHORTHANDS[name]
    sizes, *extras = text.split(":")
    numbers = re.split("[xX×]", sizes.strip())
    if len(numbers) != len(form.sizes.split("x")) or not all(
        re.fullmatch(r"[0-9]{1,18}", number) for number in numbers
    ):
        raise ArgumentError(f"{name} takes the sizes {form.sizes}, as whole numbers; got {brief(sizes)}")
    dtype, options = "float32", dict(form.options)
    for extra in extras:
        key, _, value = extra.partition("=")
        if extra in DTYPES and extra is extras[-1]:
            dtype = extra
        elif key in options and re.fullmatch(r"[0-9]{1,9}", value):
            options[key] = int(value)
        else:
            legal = [*(f"{option}=N" for option in options), *DTYPES]
            raise ArgumentError(f"{name}: unknown option {brief(extra)}; use {choices(legal)}, one dtype last")
    with O.graph(name) as builder:
        numpy = form.build(dtype, *map(int, numbers), **options)
    return Workload(builder.graph, numpy)
