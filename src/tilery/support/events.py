"""The binary formats in which compiled code reports trace events and failed run-time checks.

A traced program takes a log, an array of int64: `LOG_HEADER`, then each core's count of the events that did not fit.
An event is four little-endian 32-bit words: kind | core << 8, a detail, and two for the time in nanoseconds.

After its other parameters a program may take its call's record, also of int64: `RECORD_HEADER`, then the size in
bytes of each argument.
"""

from enum import IntEnum
from typing import TypeAlias

from tilery.support.errors import AllocationError, KernelAssertionError, KernelBoundsError, TileryError

EVENT_WORDS = 4
LOG_HEADER = ("used bytes", "capacity", "address of the events")
RECORD_HEADER = ("failed check, from 1, or -1 if the call was interrupted", "its first value", "its second value")
MEASURES = ("the first condition on the sizes that fails, from 1", "bytes of shared scratch", "bytes for each worker")
"""What a program with open sizes reports for their values, as int64, before it is run."""

Failure: TypeAlias = tuple[int, str, str] | tuple[int, str, str, str]
"""A run-time check's error: an index into `ERRORS`, a format string for its two values, and literal text to append.

A fourth member is an open size, whose value goes before that text."""
ERRORS = (KernelBoundsError, KernelAssertionError, AllocationError)


class EventKind(IntEnum):
    """The detail of a START is the kernel's number, and that of a copy its bytes. END closes any of the others."""

    START = 1
    END = 2
    COPY_IN = 3
    COPY_OUT = 4


def error_of(failure: Failure, *values: int) -> TileryError:
    """The exception for a failed check, given the values from the call's record."""
    kind, template, text = failure[:3]
    return ERRORS[kind](template.format(*values) + text)
