"""ops-gnn refuses operands with a RuntimeError that names the operator, and its programs catch that."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from tilery.support.errors import ArgumentError, KernelBoundsError

Operator = TypeVar("Operator", bound=Callable[..., Any])


class OperandError(ArgumentError, RuntimeError):
    """A graph operator's operands do not fit."""


def named_in_errors(operator: Operator) -> Operator:
    """Puts the operator's name before what the shared checks say, and makes their errors RuntimeErrors too."""
    name = operator.__name__.removeprefix("_")

    @wraps(operator)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return operator(*arguments, **keywords)
        except (ArgumentError, KernelBoundsError) as refusal:
            kind = OperandError if isinstance(refusal, ArgumentError) else KernelBoundsError
            raise kind(str(refusal) if str(refusal).startswith(name) else f"{name}: {refusal}") from None

    return cast(Operator, call)
