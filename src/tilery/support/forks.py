"""Fork safety: keeps a forked child from deadlocking on a lock that another of its parent's threads held.

Only the forking thread exists in the child, so such a lock would never be released. There are two remedies. Short work
under locks that are not Tilery's, such as LLVM's and those of imports, runs in a `postponed` block, which makes a fork
wait. Tilery's own locks may be held for long, so they are `Lock`s, which the child replaces.
"""

import importlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Generic, TypeVar, overload
from weakref import WeakSet

from typing_extensions import Self

Computed = TypeVar("Computed")

_condition = threading.Condition()
_depths: Counter[int] = Counter()
"""For each thread that is in a `postponed` block: how deeply they are nested."""
_forking: set[int] = set()
"""The threads that wait to fork."""
_locks: WeakSet["Lock"] = WeakSet()


@contextmanager
def postponed() -> Iterator[None]:
    """Makes a fork by another thread wait until the block has ended. Any number of threads may be in such blocks."""
    thread = threading.get_ident()
    with _condition:
        # A waiting fork goes first, or busy threads could starve it. The timeout rules out a deadlock.
        _condition.wait_for(lambda: thread in _depths or not _forking, timeout=2)
        _depths[thread] += 1
    try:
        yield
    finally:
        with _condition:
            _depths[thread] -= 1
            if not _depths[thread]:
                del _depths[thread]
                _condition.notify_all()


def import_module(name: str) -> ModuleType:
    """Imports a module on first use. Forks wait, since a child forked halfway through could never import it."""
    with postponed():
        return importlib.import_module(name)


class Lock:
    """A reentrant lock that a forked child finds free."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def replace_if_held(self) -> None:
        """Called in a forked child, where a thread that held the lock does not exist."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class cached_property(Generic[Computed]):
    """A `functools.cached_property` without a lock.

    Up to Python 3.11 that one computes under a lock that all instances share, which a fork could leave held.
    """

    def __init__(self, compute: Callable[[Any], Computed]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type) -> Computed: ...

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        # If two threads compute it, both get the first result.
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def _before_fork() -> None:
    _condition.acquire()
    _forking.add(thread := threading.get_ident())
    _condition.wait_for(lambda: _depths.keys() <= {thread})


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _condition.notify_all()
    _condition.release()


def _in_child() -> None:
    global _condition
    _condition = threading.Condition()
    _forking.clear()
    for lock in _locks:
        lock.replace_if_held()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
