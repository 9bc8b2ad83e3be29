"""A function in the tile language, apart from how it is launched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

from tilery.graph.operator import signature_of
from tilery.support.errors import ArgumentError, KernelError, brief
from tilery.tile.language.control import BUILTINS
from tilery.tile.language.machine import NATIVE, Dialect, is_running, machine
from tilery.tile.language.source import KernelSource, quoting

Constant = TypeVar("Constant")


@dataclass(frozen=True)
class ConstExpr(Generic[Constant]):
    """Annotates a parameter whose value is compiled in. It may also wrap the value at a launch."""

    value: Constant


class TileFunction:
    """A Python function with its source and parameters. `Kernel` adds compiling and launching to it."""

    checked_errors: tuple[type[Exception], ...] = (Exception,)
    """The errors whose run-time checks are compiled."""

    def __init__(self, python: Callable[..., Any], dialect: Dialect = NATIVE, is_portable: bool = True) -> None:
        self.dialect, self.is_portable = dialect, is_portable
        if not isinstance(python, FunctionType):
            raise ArgumentError(f"jit: expected a function, got {brief(python)}; other decorators go above @jit")
        self.python, self.source, self._signature = (
            python,
            KernelSource(python),
            signature_of(python, follow_wrapped=False),
        )
        declared = self._signature.parameters.values()
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in declared):
            raise ArgumentError(f"jit: {python.__name__} cannot take *args or **kwargs; pass a tuple")
        self.parameters = [each.name for each in declared]
        self.constants = tuple(place for place, each in enumerate(declared) if "ConstExpr" in str(each.annotation))
        self._positional = sum(each.kind is not each.KEYWORD_ONLY for each in declared)
        self._defaults = {each.name: each.default for each in declared if each.default is not each.empty}

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        """A value for each parameter, in their order."""
        rest, named = self.parameters[len(arguments) :], {**self._defaults, **keywords}
        if len(arguments) > self._positional or not keywords.keys() <= set(rest) <= named.keys():
            try:
                self._signature.bind(*arguments, **keywords)
            except TypeError as problem:
                raise ArgumentError(f"{self.python.__name__}: {problem}") from None
        return (*arguments, *map(named.__getitem__, rest))

    def entered(self) -> AbstractContextManager[None]:
        """For the time of one call. Each function has its own dialect, but its callers may have lifted the rules."""
        return machine().in_mode(dialect=self.dialect, is_portable=self.is_portable and machine().mode.is_portable)

    def interpret(
        self, arguments: Sequence[Any], code: CodeType | None = None, more_globals: Mapping[str, Any] | None = None
    ) -> Any:
        """Runs the function as Python, so that print and a debugger work. `code` is an instrumented version of it."""
        python, code = self.python, code or self.python.__code__
        scope = {**BUILTINS, **python.__globals__, **(more_globals or {})}
        cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
        function = FunctionType(code, scope, python.__name__, None, tuple(cells[name] for name in code.co_freevars))
        named = dict(zip(self.parameters[code.co_argcount :], arguments[code.co_argcount :], strict=True))
        try:
            with self.entered():
                return function(*arguments[: code.co_argcount], **named)
        except Exception as problem:
            frame = problem.__traceback__ and problem.__traceback__.tb_next
            if frame is None or type(problem).__name__ == "BdbQuit" or getattr(problem, "is_quoted", False):
                raise
            raise quoting(problem, self.source.line(frame.tb_lineno)).with_traceback(frame) from None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs it as a helper of an interpreted kernel. The front end inlines such a call instead."""
        if not is_running():
            raise KernelError(f"a kernel is launched on a number of blocks: {self.python.__name__}[blocks](arguments)")
        return self.interpret(self.bind(arguments, keywords))
