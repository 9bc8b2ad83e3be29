"""`InferenceSession`, with the interface of ONNX Runtime's, so that a program moves over by changing its import."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, repeat
from typing import Any

import numpy as np

from tilery.backends.module import Module
from tilery.codegen.loader.shared_runtime import set_num_threads
from tilery.codegen.triton.targets import has_triton
from tilery.interop.onnx.description import ModelMetadata, NodeArg
from tilery.interop.onnx.model import Model
from tilery.interop.onnx.runner import Runner
from tilery.runtime.gpu.cuda import why_no_gpu
from tilery.support.dtypes import as_dtype
from tilery.support.errors import ArgumentError, brief, choices

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only the threads and the overrides have an effect. Other attributes may be set, and change no result."""

    intra_op_num_threads: int = 0
    """If above 0, a session passes it to `tilery.set_num_threads`, which holds for the whole process."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    free_dimensions: dict[str, int] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes an open size, as `shapes` does in `from_onnx`."""
        self.free_dimensions[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """These keys configure ONNX Runtime's own machinery, so they are ignored."""


def get_available_providers() -> list[str]:
    """CUDA's is among them if there is a GPU, and Triton."""
    return [_CUDA] * (has_triton() and why_no_gpu() is None) + [_CPU]


def _compile_options(providers: Sequence[Any], provider_options: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For the first provider that is available. Unlike ONNX Runtime, it uses TF32 only if `use_tf32` says so."""
    given: dict[str, Mapping[str, Any]] = dict(
        each if isinstance(each, tuple) else (each, options)
        for each, options in zip(providers, chain(provider_options, repeat({})), strict=False)
    )
    if next((name for name in given if name in (_CPU, _CUDA)), None) == _CUDA and _CUDA in get_available_providers():
        return {
            "device": f"cuda:{given[_CUDA].get('device_id', 0)}",
            "tf32": str(given[_CUDA].get("use_tf32")) in ("1", "True"),
        }
    if given and _CPU not in given:
        warnings.warn(f"the providers {choices(given)} are not available; {_CPU} is used", stacklevel=3)
    return {}


class InferenceSession:
    """A model that is compiled once, here, for all values of its open sizes. Any number of threads may run it."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: Any = None,
    ) -> None:
        """`sess_options` is Tilery's `SessionOptions` or ONNX Runtime's. The providers are CUDA's and the CPU's."""
        options = _compile_options(providers or (), provider_options or ())
        self._providers = [_CUDA] * bool(options) + [_CPU]
        if threads := getattr(sess_options, "intra_op_num_threads", 0):
            set_num_threads(threads)
        self._model = model = Model(path_or_bytes, uses_winograd=not options)
        declared = {size for type_ in model.inputs.values() for size in type_.shape or ()}
        overrides = getattr(sess_options, "free_dimensions", {})
        self._runner = Runner(model, {name: size for name, size in overrides.items() if name in declared}, options)
        self._places = {name: place for place, (name, _) in enumerate(model.outputs)}
        _ = self.module  # compiled now, so that the first request does not wait

    @property
    def module(self) -> Module | None:
        """The compiled module, for `explain` or `export`; None if the model is compiled anew for some inputs."""
        return self._runner.module

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all, as NumPy arrays. `input_feed` has an array or a nested list for each input."""
        model = self._model
        if isinstance(output_names, str) or (
            unknown := [name for name in output_names or () if name not in self._places]
        ):
            given = output_names if isinstance(output_names, str) else unknown[0]
            raise ArgumentError(
                f"{model.name}: expected a list of the outputs {choices(self._places)}, got {brief(given)}"
            )
        if not isinstance(input_feed, Mapping) or input_feed.keys() != model.inputs.keys():
            got = choices(input_feed) if isinstance(input_feed, Mapping) else brief(input_feed)
            raise ArgumentError(
                f"{model.name}: the feed must map the inputs {choices(model.inputs)} to arrays, got {got}"
            )
        results = self._runner.run({name: self._as_array(name, input_feed[name]) for name in model.inputs})
        return [results[self._places[name]] for name in output_names] if output_names else list(results)

    def _as_array(self, name: str, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        dtype = self._model.inputs[name].dtype
        try:
            return np.array(value, dtype and as_dtype(dtype).numpy)
        except (ValueError, TypeError, OverflowError) as problem:
            raise ArgumentError(
                f"{self._model.name}: the list for {name!r} is no tensor of {dtype}: {problem}"
            ) from None

    def get_inputs(self) -> list[NodeArg]:
        return deepcopy(self._model.description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(self._model.description.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._model.description.metadata)

    def get_providers(self) -> list[str]:
        return list(self._providers)
