"""What is kept of tuning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "wrong", "refused", "crashed", "timeout"]


@dataclass(frozen=True)
class Failed:
    status: Status
    message: str


@dataclass(frozen=True)
class Trial:
    """One candidate, checked and timed."""

    kernel: str
    """The name of its node, or of its tile kernel."""
    candidate: str = field(repr=False)
    """All that decides its code; for a node, the directives as JSON."""
    choices: Mapping[str, Any]
    """How it differs from the default."""
    status: Status
    """Either "ok", or why it lost: "wrong", "refused" by the compiler, "crashed" or "timeout"."""
    seconds: float | None = None
    speedup: float | None = None
    """Over the default, with which it took turns."""
    message: str = ""


@dataclass(frozen=True)
class Winner:
    candidate: str | None
    """None for the default."""
    choices: Mapping[str, Any]
    speedup: float
    trials: int
    rivals: Sequence[str] = ()
    """Of a fixed list of candidates, those that it has been ranked against; and who won or failed on which grid."""
