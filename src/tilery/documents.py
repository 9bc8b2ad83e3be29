"""Checks the structure of what was read from a user's YAML or JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilery.errors import brief, choices


def read_yaml(text: str | bytes, error: type[Exception]) -> Any:
    from tilery import yaml_text  # PyYAML would be a tenth of Tilery's import time

    return yaml_text.read(text, error)


def write_yaml(document: object) -> str:
    from tilery import yaml_text

    return yaml_text.write(document)


def plain(value: Any) -> Any:
    """With the lists and dicts of a document in place of tuples and other mappings."""
    if isinstance(value, Mapping):
        return {key: plain(member) for key, member in value.items()}
    return [plain(member) for member in value] if isinstance(value, tuple | list) else value


def fields(
    value: Any, what: str, required: Sequence[str], optional: Sequence[str] = (), *, error: type[Exception]
) -> dict[str, Any]:
    """`value`, if it is a mapping with all the required keys and no unknown one."""
    if not isinstance(value, dict):
        raise error(f"{what} must be a mapping with {choices([*required, *optional])}, got {brief(value)}")
    if unknown := [key for key in value if key not in (*required, *optional)]:
        raise error(f"{what} has the unknown key {brief(unknown[0])}; its keys are {choices([*required, *optional])}")
    if missing := [key for key in required if key not in value]:
        raise error(f"{what} lacks {choices(missing)}")
    return value


def listed(value: Any, what: str, *, error: type[Exception]) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise error(f"{what} must be a list, got {brief(value)}")
    return list(value)
