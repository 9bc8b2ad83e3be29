"""Modules for graphs with open sizes.

    DynamicModule        one program serves all sizes
    StagedModule         several programs, with Python between them wherever data decides a size or a branch
    SpecialisingModule   a program for each set of sizes, if the graph cannot be compiled otherwise

The first two check what their code assumes whenever they see new sizes. Sizes that break an assumption may still be
legal, as when an open axis of 1 is broadcast. They go to another module, in which only the other axes are open.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from textwrap import indent
from typing import Any, NoReturn

import numpy as np

from tilery.arrays.interchange import as_array, as_writable_array, note_written
from tilery.backends.compilation import GraphCompilation, parameter_of
from tilery.backends.module import Module, Recipe
from tilery.codegen.device import ModuleCall
from tilery.codegen.loader.executable import Executable
from tilery.codegen.loader.parameters import Parameter
from tilery.graph.host_operators import Conditional, HostOperator, Nonce
from tilery.graph.node import Node
from tilery.graph.ops.loops import HostLoop
from tilery.graph.sizes import Dimension, OpenSize, is_symbol, substituted, symbol_named
from tilery.graph.stages import Branch, CompiledStage, HostStage, Repetition, Stage, compiled_stages, stages
from tilery.graph.types import ConstantTensorType, TensorType, is_static, members_of
from tilery.runtime import NpuTensor
from tilery.runtime.gpu.device import Gpu
from tilery.runtime.gpu.spans import is_on_gpu
from tilery.support.dtypes import Array, as_dtype
from tilery.support.errors import ArgumentError, ChangedFileError, CompileError, GraphError
from tilery.support.events import Failure

MAX_SPECIALISATIONS = 64
_MAX_KNOWN_SHAPES = 256
"""A module remembers how to call its code for this many sets of shapes. Working that out again takes about 0.1 ms."""
_shape_of = attrgetter("shape")

Sizes = dict[str, Dimension]
"""The value of each symbol in one call."""


class OpenModule(Module):
    """What they share: a call is routed by the shapes of its inputs."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.graph, recipe.file)
        self._recipe = recipe
        self._calls: dict[Hashable, ModuleCall] = {}
        self._others: dict[tuple[TensorType, ...], Module] = {}
        """The modules that were made for narrower types, the most recently used last."""
        self._has_users_operators = any(node.operator.is_user_defined for node in self._graph.nodes.values())

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if named or (inputs and type(inputs[0]) is dict):
            inputs = self._in_order(inputs, named)
        try:
            call = self._calls.get(tuple(map(_shape_of, inputs)))
        except (AttributeError, TypeError):
            call = None
        if call is None:
            types = self._types_of(inputs)
            route = self._route(types)
            if isinstance(route, Module):  # it is not remembered here, so that `_others` can drop it
                return route(*inputs, out=out)
            if len(self._calls) >= _MAX_KNOWN_SHAPES:
                self._calls = {}
            call = self._calls[tuple(each.shape for each in types)] = route
        return call(inputs, out)

    @abstractmethod
    def _route(self, types: list[TensorType]) -> ModuleCall | Module:
        """How to run its own code on inputs of these types, or else the module that serves them."""

    def specialised(self, inputs: Sequence[Any] | None = None) -> Module:
        return self._for_types(self._types_of(inputs))

    def _types_of(self, inputs: Sequence[Any] | None) -> list[TensorType]:
        if inputs is None:
            self._refuse("this needs sizes, and the graph leaves some open")
        arrays = [
            value
            if isinstance(value, NpuTensor) or is_on_gpu(value)
            else as_array(value, f"{self.name}: input {position}")
            for position, value in enumerate(inputs)
        ]
        try:
            types: list[TensorType] = [ConstantTensorType(tuple(array.shape), array.dtype) for array in arrays]
        except GraphError as error:
            raise ArgumentError(f"{self.name}: these inputs do not fit the graph: {error}") from None
        self._graph.check_inputs(types)
        self._recipe.sizes.check_bounds(self._graph, types)
        return types

    def _refuse(self, problem: str) -> NoReturn:
        raise ArgumentError(
            f"{self.name}: {problem}. Use module.specialised(inputs), or give an evaluator its parameters"
        )

    def _for_types(self, types: Sequence[TensorType], problem: str = "") -> Module:
        module = self._others.pop(key := tuple(types), None) or self._recipe_for(types, problem).module()
        self._others[key] = module
        for oldest in list(self._others)[:-MAX_SPECIALISATIONS]:
            self._others.pop(oldest, None)
        return module

    def _recipe_for(self, types: Sequence[TensorType], problem: str) -> Recipe:
        try:
            return self._recipe.for_types(types)
        except ChangedFileError:
            raise
        except GraphError as error:
            details = f"{problem}. {error}" if problem else error
            raise ArgumentError(f"{self.name}: these inputs do not fit the graph: {details}") from None

    def _sizes_in(self, types: Sequence[TensorType]) -> tuple[Sizes, str | None]:
        """The symbols' values, and what is wrong if some open axis does not have the size that they give it."""
        axes = [
            (node, own, given)
            for node, type_ in zip(self._graph.inputs_nodes, types, strict=True)
            for own, given in zip(node.type.shape or (), type_.shape or (), strict=True)
        ]
        sizes: Sizes = {own: given for _, own, given in reversed(axes) if isinstance(own, str) and is_symbol(own)}
        for node, own, given in axes:
            if (expected := substituted(own, sizes)) != given:
                return sizes, f"{own} is {expected}, but it is {given} in the input {node.name!r}"
        return sizes, None

    def _gives(self, outputs: Sequence[Parameter], types: Sequence[TensorType]) -> bool:
        """Whether these are the outputs for those inputs. Users' operators check sizes without noting conditions."""
        return (
            not self._has_users_operators
            or list(map(parameter_of, self._recipe_for(types, "").graph.results)) == outputs
        )

    def _fall_back(self, types: Sequence[TensorType], problem: str) -> Module:
        """The module for sizes that this one's code does not serve. If they are illegal, it raises with `problem`."""
        own, narrowed = [node.type for node in self._graph.inputs_nodes], self._narrowed(types)
        if narrowed == own or tuple(types) in self._others:
            return self._for_types(types, problem)
        if tuple(narrowed) not in self._others:
            self._recipe_for(types, problem)  # refuses illegal sizes before any time goes into compiling
        try:
            return self._for_types(narrowed)
        except ArgumentError:
            return self._for_types(types, problem)

    def _narrowed(self, types: Sequence[TensorType]) -> list[TensorType]:
        """The inputs' own types, with each open size of 1 fixed, and a new symbol where one has two values."""
        names: dict[tuple[str, Dimension], Dimension] = {}

        def narrowed(own: Dimension, given: Dimension) -> Dimension:
            if isinstance(own, int) or given == 1 or not is_symbol(own):
                return given
            earlier = sum(name == own for name, _ in names)
            return names.setdefault(
                (own, given), OpenSize.of(symbol_named(f"{own} ({earlier + 1})")) if earlier else own
            )

        return [
            TensorType(map(narrowed, node.type.shape or (), type_.shape or ()), type_.dtype)
            for node, type_ in zip(self._graph.inputs_nodes, types, strict=True)
        ]


class DynamicModule(OpenModule):
    """One program, which takes the symbols' values as arguments."""

    def __init__(self, recipe: Recipe, compilation: GraphCompilation) -> None:
        super().__init__(recipe)
        self._compilation = compilation
        image = compilation.image
        self._loaded = image.load_code() if image.target.is_runnable else None

    @property
    def compilation(self) -> GraphCompilation:
        return self._compilation

    def executable_for(self, inputs: Sequence[Any] | None) -> Executable:
        found = self._bound(self._types_of(inputs))
        return found.executable_for(inputs) if isinstance(found, Module) else found

    def _route(self, types: list[TensorType]) -> ModuleCall | Module:
        found = self._bound(types)
        return found if isinstance(found, Module) else found.call

    def _bound(self, types: list[TensorType]) -> Executable | Module:
        """The code, bound to the sizes of these types."""
        if self._loaded is None:
            raise CompileError(self._compilation.target.why_not_runnable())
        (code, weights), graph, (sizes, problem) = self._loaded, self._graph, self._sizes_in(types)
        if problem:
            return self._fall_back(types, problem)
        values = [int(sizes[name]) for name in self._compilation.image.signature.symbols]
        failed, shared_bytes, worker_bytes = code.measure(values)
        if failed:
            node, condition, symbols = code.artifact.conditions[failed - 1]
            actual = " and ".join(f"{name} is {sizes[name]}" for name in symbols)
            return self._fall_back(types, f"{node} needs {condition}, but {actual}")
        declared = zip(self._compilation.image.signature.inputs, graph.inputs_nodes, strict=True)
        inputs = [parameter_at(node, sizes, is_state=each.is_state) for each, node in declared]
        outputs = [parameter_at(node, sizes) for node in graph.results]
        if not self._gives(outputs, types):
            return self._for_types(types)
        failures = [_with_value(failure, sizes) for failure in code.artifact.failures]
        artifact = replace(code.artifact, shared_bytes=shared_bytes, worker_bytes=worker_bytes, failures=failures)
        return Executable(self.name, code, inputs, outputs, weights, sizes=values, artifact=artifact)


def _with_value(failure: Failure, sizes: Sizes) -> Failure:
    return failure[0], failure[1], "".join(str(substituted(OpenSize(size), sizes)) for size in failure[3:]) + failure[2]


def parameter_at(node: Node, sizes: Mapping[str, Dimension], *, is_state: bool = False) -> Parameter:
    return Parameter(node.name, as_dtype(node.type.dtype), substituted(node.type.shape, sizes), is_state=is_state)


class SpecialisingModule(OpenModule):
    """Compiles for each new set of sizes and dtypes, and keeps the recent ones."""

    def __init__(self, recipe: Recipe, reason: str) -> None:
        super().__init__(recipe)
        self._reason = reason

    @property
    def compilation(self) -> GraphCompilation:
        self._refuse(f"this needs sizes, since the graph is compiled for each set of them: {self._reason}")

    def explain(self) -> str:
        return f"{self.name} is compiled for each new set of sizes, because of this:\n  {self._reason}"

    def _route(self, types: list[TensorType]) -> Module:
        return self._for_types(types)


class StagedModule(OpenModule):
    """Runs the graph's stages in turn. All are compiled beforehand, those of both branches too."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._stages = stages(recipe.graph)
        self._nonces = {node: node.operator for node in recipe.graph.all_nodes if isinstance(node.operator, Nonce)}
        self._modules = {stage: recipe.for_stage(stage.graph).module() for stage in compiled_stages(self._stages)}

    @property
    def compilation(self) -> GraphCompilation:
        raise CompileError(
            f"{self.name}: it needs Python around its programs, because {self._graph.why_staged}. "
            "It can be called and explained, but not exported or timed in native code"
        )

    def specialised(self, inputs: Sequence[Any] | None = None) -> Module:
        has_fixed_inputs = all(is_static(node.type) for node in self._graph.inputs_nodes)
        return self if inputs is None and has_fixed_inputs else super().specialised(inputs)

    def executable_for(self, inputs: Sequence[Any] | None) -> Executable:
        return self.compilation.image.load()

    def explain(self) -> str:
        return f"{self.name} runs in stages, because {self._graph.why_staged}\n\n" + self._text(self._stages)

    def _text(self, sequence: Sequence[Stage]) -> str:
        parts = []
        for stage in sequence:
            if isinstance(stage, CompiledStage):
                parts.append(self._modules[stage].explain())
            elif isinstance(stage, Repetition):
                parts.append(f"each step of {stage.node.name!r}:\n{indent(self._text(stage.steps) or 'nothing', '  ')}")
            elif isinstance(stage, HostStage):
                parts.append(
                    f"from the data of {stage.node.sources[0].name!r}: {', '.join(stage.node.operator.new_symbols)}"
                )
            else:
                then, otherwise = (indent(self._text(arm) or "nothing", "  ") for arm in (stage.then, stage.otherwise))
                parts.append(f"if {stage.node.sources[0].name!r}:\n{then}\nelse:\n{otherwise}")
        return "\n\n".join(parts)

    def _route(self, types: list[TensorType]) -> ModuleCall | Module:
        sizes, problem = self._sizes_in(types)
        return self._fall_back(types, problem) if problem else lambda inputs, out: self._run(inputs, out, dict(sizes))

    def _run(self, inputs: Sequence[Any], out: Any, sizes: Sizes) -> Any:
        """Between stages all is on the host, so tensors on a GPU are copied from it, and the results back."""
        gpu = self._recipe.device
        if not isinstance(gpu, Gpu) or not any(map(is_on_gpu, inputs)):
            return self._run_on_arrays(inputs, out, sizes)
        if out is not None:
            raise ArgumentError(f"{self.name}: a graph that has stages takes no `out` with tensors on a GPU")
        results = self._run_on_arrays([gpu.download(each) if is_on_gpu(each) else each for each in inputs], None, sizes)
        return tuple(map(gpu.upload, results)) if isinstance(results, tuple) else gpu.upload(results)

    def _run_on_arrays(self, inputs: Sequence[Any], out: Any, sizes: Sizes) -> Any:
        arrays = [as_array(value, f"{self.name}: input {position}") for position, value in enumerate(inputs)]
        self._graph.check_inputs([ConstantTensorType(array.shape, array.dtype) for array in arrays])
        values = dict(zip(self._graph.inputs_nodes, arrays, strict=True))
        call = next(self._recipe.calls)
        values |= {node: nonce.value_in(call) for node, nonce in self._nonces.items()}
        self._run_stages(self._stages, values, sizes)
        results: list[Any] = []
        for array in (values[node] for node in self._graph.results):
            results.append(array.copy() if any(array is other for other in (*arrays, *results)) else array)
        if out is not None:
            results = self._copied_out(results, list(out) if isinstance(out, tuple | list) else [out])
        return results[0] if len(results) == 1 else tuple(results)

    def _run_stages(self, sequence: Sequence[Stage], values: dict[Node, Array], sizes: Sizes) -> None:
        for stage in sequence:
            if isinstance(stage, CompiledStage):
                carriers = [np.empty((int(sizes[name]), 0), bool) for name in stage.symbols]
                results = self._modules[stage](*(values[node] for node in stage.reads), *carriers)
                values.update(zip(stage.writes, results if isinstance(results, tuple) else [results], strict=True))
                continue
            node = stage.node
            if isinstance(stage, Branch):
                flag = bool(values[node.sources[0]].item())
                self._run_stages(stage.then if flag else stage.otherwise, values, sizes)
                results = [values[source] for source in Conditional.branch(node.sources, flag)]
                values.update((element, results[index]) for element, index in stage.elements.items())
            elif isinstance(stage, Repetition):
                results = self._repeat(stage, values, sizes)
                values.update((element, results[index]) for element, index in stage.elements.items())
            else:
                results = [values.setdefault(node, values[node.sources[0]])]
            assert isinstance(node.operator, HostOperator)
            sizes.update(node.operator.sizes_in(results))

    def _repeat(self, stage: Repetition, values: Mapping[Node, Array], sizes: Sizes) -> list[Array]:
        loop, operands = stage.node.operator, [values[node] for node in stage.reads]
        assert isinstance(loop, HostLoop)

        def step(state: Sequence[Array]) -> list[Array]:
            own = dict(zip(stage.body.inputs_nodes, [*state, *operands[loop.state :]], strict=True))
            self._run_stages(stage.steps, own, sizes | loop.sizes_in(state))
            return [own[node] for node in stage.body.results]

        stacks = [TensorType(substituted(each.shape, sizes), each.dtype) for each in members_of(stage.node.type)]
        return loop.run(step, operands[: loop.state], substituted(loop.most_steps, sizes), stacks[loop.state :])

    def _copied_out(self, results: Sequence[Array], out: list[Any]) -> list[Any]:
        """Only the finished results show which shapes `out` must have."""
        if len(out) != len(results):
            raise ArgumentError(f"{self.name}: takes {len(results)} outputs, got {len(out)}")
        views = [as_writable_array(each, f"{self.name}: output {position}") for position, each in enumerate(out)]
        for position, (node, result, view) in enumerate(zip(self._graph.results, results, views, strict=True)):
            Parameter(node.name, as_dtype(result.dtype), result.shape).check(view, f"{self.name}: output {position}")
        for result, view in zip(results, views, strict=True):
            view[...] = result
        note_written(out)
        return out
