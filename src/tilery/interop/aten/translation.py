"""Applies the table to the nodes of an ATen graph, and holds each result to the type that torch has inferred."""

import operator
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import tilery.op as O
from tilery.graph.builder import Value, isolated
from tilery.graph.operator import signature_of
from tilery.graph.ops.composition import shape_of, with_shape
from tilery.graph.sizes import substituted
from tilery.interop.aten.metadata import SYMBOLIC, dtype_of_fake, fake_of, shape_of_fake, size_formula
from tilery.interop.aten.table import Call, converted, entry_for, require
from tilery.support.errors import GraphError, UnsupportedModelError

_RESULT_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_NUMBER_DTYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


def known_at_compile_time(fake: Any) -> Any:
    """A number or an open size for the value of a node. None if it is a tensor, or has to be passed as one."""
    if isinstance(fake, int | float):
        return fake
    try:
        return size_formula(fake) if isinstance(fake, torch.SymInt) else None
    except UnsupportedModelError:
        return None


def type_of_fake(fake: Any) -> tuple[tuple[Any, ...], str]:
    """The shape and the dtype. A symbolic number is a tensor without axes."""
    if isinstance(fake, SYMBOLIC):
        return (), _NUMBER_DTYPES[type(fake)]
    dtype = dtype_of_fake(fake)
    return shape_of_fake(fake), dtype.name


def translated(
    node: Node, tensor_of: Callable[[Node], Any], random_key: Callable[[], Value], hints: Mapping[str, int]
) -> Any:
    """The node's value, or a list of them. `tensor_of` gives those of its operands."""

    def value_of(source: Node) -> Any:
        known = known_at_compile_time(fake_of(source))
        return tensor_of(source) if known is None else known

    if node.target is operator.getitem:
        return tensor_of(node.args[0])[node.args[1]]
    entry = entry_for(node.target)
    if entry is None:
        raise UnsupportedModelError("it is not in the table")
    arguments, keywords = map_arg(_by_schema(node, entry), value_of)
    call = Call(fake := fake_of(node), map_arg(node.args, fake_of), _used_results(node).__contains__, random_key)
    results = entry(call, *arguments, **keywords)
    if not isinstance(fake, tuple | list):
        return _conformed(results, fake, hints)
    return [_conformed(result, each, hints) for result, each in zip(results, fake, strict=True)]


def _used_results(node: Node) -> list[int]:
    return sorted(user.args[1] for user in node.users if user.target is operator.getitem)


@cache
def _parameters(entry: Callable[..., Any]) -> frozenset[str]:
    return frozenset(signature_of(entry).parameters)


def _by_schema(node: Node, entry: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every argument, with the schema's defaults. A keyword that the entry lacks is left out if it changes nothing."""
    arguments, keywords = list(node.args), {}
    for parameter in node.target._schema.arguments[len(arguments) :]:
        name, default = parameter.name, parameter.default_value
        value = node.kwargs.get(name, default)
        if not parameter.kwarg_only:
            arguments.append(value)
        elif name in _parameters(entry):
            keywords[name] = value
        else:
            require(name in _RESULT_OPTIONS or value == default, f"the argument {name}")
    return arguments, keywords


def _conformed(result: Any, fake: Any, hints: Mapping[str, int]) -> Any:
    if fake is None or result is None:
        return None
    result, shape = converted(result, dtype_of_fake(fake)), shape_of_fake(fake)
    if len(shape) != len(shape_of(result)):
        return with_shape(result, shape)
    # Two formulas may differ for one size, and a reshape between them would hinder fusion.
    require(substituted(shape, hints) == substituted(shape_of(result), hints), f"a result of shape {list(shape)}")
    return result


class Trials:
    """Finds out whether nodes can be compiled, by translating each on stand-ins for its operands."""

    def __init__(self, hints: Mapping[str, int]) -> None:
        self._hints = hints
        self._outcomes: dict[Hashable, str | None] = {}

    def obstacle(self, node: Node) -> str | None:
        """Why the node must run in torch, or None."""
        if entry_for(node.target) is None:
            return "it is not in the table"
        try:
            given = map_arg((node.args, dict(node.kwargs)), lambda source: _description(fake_of(source)))
            key = node.target, repr((given, _description(fake_of(node)), _used_results(node)))
            if key not in self._outcomes:
                self._outcomes[key] = self._attempt(node)
        except GraphError as problem:
            return str(problem)
        return self._outcomes[key]

    def _attempt(self, node: Node) -> str | None:
        try:
            with isolated():
                results = translated(
                    node,
                    lambda source: O.tensor(*type_of_fake(fake_of(source))),
                    lambda: O.tensor((), "uint64"),
                    self._hints,
                )
        except (GraphError, TypeError) as problem:  # the latter for a run-time number where an entry needs a constant
            return str(problem)
        is_missing = any(results[place] is None and fake_of(node)[place] is not None for place in _used_results(node))
        return "one of its results is not supported" if is_missing else None


def _description(fake: Any) -> Any:
    if fake is None or isinstance(fake, tuple | list):
        return fake and list(map(_description, fake))
    known = known_at_compile_time(fake)
    if known is not None:
        return known
    type_ = type_of_fake(fake)
    return (*type_, fake.stride(), fake.storage_offset()) if isinstance(fake, torch.Tensor) else type_
