"""One compiled part of an ATen graph. It is compiled at its first call, for the layouts that its inputs have then."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

import tilery.op as O
from tilery.arrays.torch_tensors import TENSOR_READER, empty_strided, view_of_values
from tilery.backends.compiling import compile
from tilery.codegen.loader.executable import Executable
from tilery.codegen.loader.parameters import Parameter
from tilery.codegen.loader.shared_runtime import notice_torch
from tilery.graph.builder import Value
from tilery.graph.graph import Graph
from tilery.graph.ops.random_numbers import threefry
from tilery.graph.sizes import substituted
from tilery.interop.aten.metadata import (
    SYMBOLIC,
    Order,
    dense_strides,
    fake_of,
    inverse,
    is_dense,
    memory_order,
    symbols_in,
)
from tilery.interop.aten.translation import known_at_compile_time, translated, type_of_fake
from tilery.interop.aten.weights import WeightCache
from tilery.rewrites import optimised, small_constants
from tilery.rewrites.engine import rewritten
from tilery.rewrites.layout import order_of, transposed
from tilery.support import forks
from tilery.support.errors import KernelError

_MAX_KNOWN_SIZES = 256


@dataclass(frozen=True)
class PartOptions:
    backend: str
    device: torch.device
    uses_winograd: bool


@dataclass(frozen=True)
class PartSource:
    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    symbols: Sequence[str]
    hints: Mapping[str, int]
    weights: Sequence[int]
    """The positions of the inputs that may be packed."""
    free_outputs: Collection[Node]
    """Those whose layout the compiler may choose."""
    options: PartOptions


class Part:
    def __init__(self, source: PartSource) -> None:
        self._source = source
        self._unpacked: _CompiledPart | None = None
        self._packed = WeightCache(source.weights, self._compiled_with_weights) if source.weights else None
        self._compiling = forks.Lock()

    def function(self) -> Callable[[tuple[Any, ...], tuple[int, ...]], Sequence[Any]]:
        """It takes the inputs and the symbols' values. FX can call only what has a function's name."""

        def compiled_part(inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> Sequence[Any]:
            code = (self._packed and self._packed.code_for(inputs)) or self._unpacked or self._compiled(inputs)
            try:
                return code.run(inputs, sizes)
            except KernelError as failure:
                problem = failure
            self._run_in_torch(inputs, sizes)
            raise problem

        return compiled_part

    def _compiled(self, inputs: Sequence[Any]) -> _CompiledPart:
        kind = _GpuPart if self._source.options.backend == "triton" else _CompiledPart
        with self._compiling:
            self._unpacked = self._unpacked or kind(self._source, inputs, ())
            return self._unpacked

    def _compiled_with_weights(self, inputs: Sequence[Any], places: Sequence[int]) -> _CompiledPart:
        with self._compiling:
            return _CompiledPart(self._source, inputs, places)

    def _run_in_torch(self, inputs: Sequence[Any], sizes: Sequence[int]) -> None:
        """After a failed check, so that a bad index raises what it does in eager mode."""
        values, symbols = (
            dict(zip(self._source.inputs, inputs, strict=True)),
            dict(zip(self._source.symbols, sizes, strict=True)),
        )

        def value_of(node: Node) -> Any:
            return values[node] if node in values else substituted(known_at_compile_time(fake_of(node)), symbols)

        for node in self._source.nodes:
            target = torch.ops.aten.reshape if node.target in _NEED_STRIDES else node.target
            values[node] = target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))


_NEED_STRIDES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


_Layout = tuple[tuple[int, ...], tuple[int, ...], Any]
"""A result's shape, strides and dtype."""


class _Binding(NamedTuple):
    """A compiled part for one set of sizes."""

    attempt: Callable[[tuple[Any, ...]], int]
    executable: Executable
    carriers: tuple[Any, ...]
    """An empty array for each symbol, whose first size is its value."""
    results: list[_Layout]


class _CompiledPart:
    """The compiled graph's tensors are torch's with their axes in the order of memory, so that none is copied."""

    def __init__(self, source: PartSource, inputs: Sequence[Any], constants: Collection[int]) -> None:
        self._source = source
        self._passed = [place for place in range(len(inputs)) if place not in constants] if constants else None
        self._conversions: list[tuple[int, Callable[[Any], Any]]] = []
        """For the inputs that the dispatcher cannot take as they are, by their positions among those passed."""
        self._is_random = False
        graph = rewritten(self._graph(inputs, constants), small_constants.evaluate)
        graph = optimised(graph, uses_winograd=source.options.uses_winograd, finds_attention=False)
        graph, self._orders = self._with_free_layouts(graph)
        self._permuted = [(place, order) for place, order in enumerate(self._orders) if order != tuple(sorted(order))]
        self._compile = partial(
            compile, graph, backend=source.options.backend, device=source.options.device,
            hints={name: source.hints[name] for name in source.symbols},
        )  # fmt: skip
        self._bindings: dict[Hashable, Any] = {}
        self._load()

    def _load(self) -> None:
        self._module = self._compile()
        notice_torch()

    def _graph(self, inputs: Sequence[Any], constants: Collection[int]) -> Graph:
        source, keys = self._source, count()
        values: dict[Node, Any] = {}
        passed: list[Value] = []
        with O.graph("part") as builder:
            builder.has_exact_sizes = False  # torch compiles again wherever a size becomes 1
            for place, (node, given) in enumerate(zip(source.inputs, inputs, strict=True)):
                (shape, dtype), is_number = type_of_fake(fake_of(node)), isinstance(fake_of(node), SYMBOLIC)
                order = () if is_number else memory_order(given)
                if place in constants:
                    stored = _constant(given.detach().permute(order))
                else:
                    if is_number or order != tuple(sorted(order)):
                        self._conversions.append(
                            (len(passed), _number_as(dtype) if is_number else methodcaller("permute", order))
                        )
                    if not is_number and given.dtype != fake_of(node).dtype:  # torch's inference has a few faults
                        self._conversions.append((len(passed), methodcaller("to", fake_of(node).dtype)))
                    passed.append(stored := O.tensor([shape[axis] for axis in order], dtype))
                values[node] = transposed(stored, inverse(order))
            seed = O.tensor((), "int64")

            def random_key() -> Value:
                self._is_random = True
                return threefry(O.bitcast(seed, "uint64"), O.full((), next(keys)))

            for node in source.nodes:
                values[node] = translated(node, values.__getitem__, random_key, source.hints)
            O.inputs(*passed, *[seed] * self._is_random, *(O.tensor((name, 0), "bool") for name in source.symbols))
            O.outputs(*(transposed(values[node], memory_order(fake_of(node))) for node in source.outputs))
        return builder.graph

    def _with_free_layouts(self, graph: Graph) -> tuple[Graph, list[Order]]:
        """Drops a last transposition where it may. So an image stays channels-last for the backward pass."""
        results, orders = list(graph.results), [memory_order(fake_of(node)) for node in self._source.outputs]
        for place, node in enumerate(self._source.outputs):
            if node in self._source.free_outputs and results[place].operator.name == "transpose":
                orders[place] = tuple(orders[place][axis] for axis in inverse(order_of(results[place])))
                results[place] = results[place].sources[0]
        return Graph(graph.name, graph.inputs_nodes, results), orders

    def _converted(self, inputs: tuple[Any, ...]) -> list[Any]:
        given = list(inputs) if self._passed is None else [inputs[place] for place in self._passed]
        for place, convert in self._conversions:
            given[place] = convert(given[place])
        return given

    def run(self, inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> Sequence[Any]:
        given = self._converted(inputs)
        if self._is_random:
            given.append(empty_strided((), (), torch.int64).random_())
        attempt, executable, carriers, types = self._bindings.get(sizes) or self._bind(given, sizes)
        written = results = [empty_strided(*each) for each in types]
        if self._permuted:
            written = results.copy()
            for place, order in self._permuted:
                written[place] = results[place].permute(order)
        if attempt((*given, *carriers, *written)) < 0:  # an input has gaps or another layout, or a tensor is empty
            executable.call((*map(_as_array, given), *carriers), list(map(view_of_values, written)))
        return results

    def _bind(self, given: Sequence[Any], sizes: tuple[int, ...]) -> _Binding:
        carriers = tuple(np.empty((size, 0), bool) for size in sizes)
        executable = self._module.executable_for([*map(_as_array, given), *carriers])
        executable.limit_threads(torch.get_num_threads())  # Dynamo compiles again when that changes
        binding = _Binding(
            executable.attempt_with(TENSOR_READER), executable, carriers, self._layouts(executable.outputs)
        )
        self._remember(sizes, binding)
        return binding

    def _remember(self, key: Hashable, binding: Any) -> None:
        if len(self._bindings) >= _MAX_KNOWN_SIZES:
            self._bindings = {}
        self._bindings[key] = binding

    def _layouts(self, outputs: Sequence[Parameter]) -> list[_Layout]:
        results = []
        for node, order, output in zip(self._source.outputs, self._orders, outputs, strict=True):
            fake, shape = fake_of(node), tuple(output.shape[axis] for axis in inverse(order))
            is_as_traced = node not in self._source.free_outputs and all(type(each) is int for each in fake.stride())
            is_exact = is_as_traced and not symbols_in(fake) and is_dense(fake)
            results.append((shape, tuple(fake.stride()) if is_exact else dense_strides(shape, order), fake.dtype))
        return results


class _GpuPart(_CompiledPart):
    """It follows torch's setting for TF32 products, which may change between calls."""

    def _load(self) -> None:
        self._modules = cache(lambda allows_tf32: self._compile(tf32=allows_tf32))

    def run(self, inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> Sequence[Any]:
        device, allows_tf32 = self._source.options.device, torch.backends.cuda.matmul.fp32_precision == "tf32"
        given = [
            each.resolve_neg() if getattr(each, "device", None) == device else torch.as_tensor(each, device=device)
            for each in self._converted(inputs)
        ]
        if self._is_random:
            given.append(torch.empty((), dtype=torch.int64, device=device).random_())
        if (binding := self._bindings.get((sizes, allows_tf32))) is None:
            carriers = [torch.empty((size, 0), dtype=torch.bool, device=device) for size in sizes]
            call: Any = self._modules(allows_tf32).executable_for([*given, *carriers])
            self._remember((sizes, allows_tf32), binding := (call, carriers, self._layouts(call.outputs)))
        call, carriers, layouts = binding
        results = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
        call.on_tensors(
            [*given, *carriers], [each.permute(order) for each, order in zip(results, self._orders, strict=True)]
        )
        return results


def _constant(tensor: Any) -> Value:
    """A read-only view is not copied, so weights that need no packing stay in torch's memory."""
    array = view_of_values(tensor.contiguous())
    array.flags.writeable = False
    return O.constant(array)


def _number_as(dtype: str) -> Callable[[Any], Any]:
    return lambda number: np.array(number, dtype)


def _as_array(given: Any) -> Any:
    if isinstance(given, np.ndarray):
        return given
    return view_of_values(given.clone() if given._is_zerotensor() else given)
