"""What compiled code and the runtime agree on about traces.

An event is four little-endian words: kind | core << 8, a detail, and a 64-bit time in nanoseconds.
A traced program also takes a log of int64: `LOG_HEADER`, then each core's count of events that did not fit.
"""

from enum import IntEnum

EVENT_WORDS = 4
LOG_HEADER = ("used bytes", "capacity", "address of the events")


class EventKind(IntEnum):
    """The detail of a start is the kernel's number, and that of a copy its bytes. `END` closes any of the others."""

    START = 1
    END = 2
    COPY_IN = 3
    COPY_OUT = 4
