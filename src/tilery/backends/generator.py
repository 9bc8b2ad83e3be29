"""The part of a back end that differs: how flat IR becomes machine code."""

from collections.abc import Callable
from dataclasses import dataclass

from tilery.ir.statements import Program
from tilery.target import Target


@dataclass(frozen=True)
class Generator:
    name: str
    source_suffix: str
    source: Callable[[Program, Target], str]
    object_code: Callable[[str, Target], bytes]
    assembly: Callable[[str, Target], str]
