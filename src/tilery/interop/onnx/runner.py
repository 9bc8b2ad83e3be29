"""Runs a model on named arrays, with as few compilations as it allows. The session and the back end share it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tilery.backends.compiling import compile
from tilery.backends.module import Module
from tilery.backends.open_modules import MAX_SPECIALISATIONS
from tilery.graph.types import Tensor, TensorType
from tilery.interop.onnx.model import Model
from tilery.interop.onnx.table import NeedsValuesError
from tilery.support.forks import cached_property


class Runner:
    """It sees the inputs' data. So where a rank or an axis depends on one, that can be compiled in as a constant."""

    def __init__(self, model: Model, shapes: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> None:
        """`options` are those of `tilery.compile`."""
        self.model, self._shapes, self._options = model, shapes, options or {}
        self._constant_inputs: set[str] = set()
        self._specialised = lru_cache(MAX_SPECIALISATIONS)(self._compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.model, self._shapes, self._options)

    @cached_property
    def module(self) -> Module | None:
        """The one module that serves all inputs, if there can be one."""
        try:
            graph = self.model.graph(self.model.input_types(self._shapes))
        except NeedsValuesError:
            return None
        return None if graph.why_specialised else compile(graph, **self._options)

    def run(self, feed: Mapping[str, Any]) -> tuple[Any, ...]:
        """`feed` has an array for each input, in the model's order."""
        results = (self.module or self._module_for(feed))(*feed.values())
        return results if isinstance(results, tuple) else (results,)

    def _module_for(self, feed: Mapping[str, Any]) -> Module:
        tensors = {name: Tensor(array) for name, array in feed.items()}
        types = tuple(tensor.type for tensor in tensors.values())
        while True:
            contents = tuple((name, tensors[name].numpy().tobytes()) for name in sorted(self._constant_inputs))
            try:
                return self._specialised(types, contents)
            except NeedsValuesError as need:
                self._constant_inputs.update(need.inputs)

    def _compiled(self, given: tuple[TensorType, ...], contents: tuple[tuple[str, bytes], ...]) -> Module:
        sizes: dict[str, Any] = {name: each.shape for name, each in zip(self.model.inputs, given, strict=True)}
        types = {
            name: TensorType(each.shape, each.dtype or own.dtype)
            for (name, each), own in zip(self.model.input_types(sizes).items(), given, strict=True)
        }
        values = {name: np.ndarray(sizes[name], types[name].dtype, content) for name, content in contents}
        return compile(self.model.graph(types, values), **self._options)
