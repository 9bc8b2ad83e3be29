"""Repeats a program's launches as one CUDA graph, which costs the host as much as a single launch.

A graph holds fixed addresses. torch's allocator tends to give a loop the same ones, so graphs are kept by address,
and most tensors need no copy. A small tensor whose address does change goes through a buffer that the graphs share.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from tilery.runtime.gpu.device import Gpu, installed_torch
from tilery.support import forks

Role = Literal["input", "output", "scratch"]

MAX_STAGED_BYTES = 1 << 22
"""Copying a larger tensor would cost more than the launches that a graph saves."""
_MAX_GRAPHS = 8
_CALLS_BEFORE_CAPTURE = 3
"""A minibatch's sizes come a few times, and then never again."""


class CudaGraphs:
    """For one set of sizes, on one stream."""

    def __init__(self, gpu: Gpu, launch_all: Callable[[Sequence[Any]], None], movable: Mapping[int, Role]) -> None:
        """`movable` has the positions of the tensors for which a copy may stand in."""
        self._gpu, self._launch_all, self._movable = gpu, launch_all, dict(movable)
        self._staged: dict[int, tuple[Any, Role]] = {}
        self._last_addresses: list[int] = []
        self._graphs: dict[tuple[int, ...], Callable[[], None] | int] = {}
        """By addresses: the graph, or until there is one, how often they have come."""
        self._lock = forks.Lock()

    def run(self, tensors: Sequence[Any]) -> None:
        with self._lock:
            self._stage_moved(tensors)
            used = list(tensors)
            for place, (buffer, role) in self._staged.items():
                used[place] = buffer.copy_(tensors[place].detach()) if role == "input" else buffer
            self._launch(used)
            for place, (buffer, role) in self._staged.items():
                if role == "output":
                    tensors[place].copy_(buffer)

    def _stage_moved(self, tensors: Sequence[Any]) -> None:
        last, self._last_addresses = self._last_addresses, [each.data_ptr() for each in tensors]
        for place in [each for each in self._movable if last[each] != self._last_addresses[each]] if last else ():
            with installed_torch().inference_mode(False):  # or a later call outside that mode could not write it
                self._staged[place] = tensors[place].new_empty(tensors[place].shape), self._movable.pop(place)
            self._graphs.clear()

    def _launch(self, tensors: Sequence[Any]) -> None:
        key = tuple([each.data_ptr() for each in tensors])
        if key not in self._graphs and len(self._graphs) >= _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        if isinstance(found := self._graphs.get(key, 0), int):
            if found < _CALLS_BEFORE_CAPTURE:
                self._graphs[key] = found + 1
                self._launch_all(tensors)
                return
            found = self._graphs[key] = self._gpu.captured(partial(self._launch_all, tensors))
        found()
