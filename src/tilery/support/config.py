"""Tilery's settings. Each environment variable is read at each use, so a program may change it while it runs."""

import math
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import platformdirs

from tilery.support.integer_checks import whole_number

VERSION = "0.1.0"
MAX_THREADS = 256

_chosen_threads: int | None = None


def _backing_dict(environment: Mapping[str, str]) -> dict[bytes, bytes] | None:
    """The private dict in which CPython keeps `os.environ`; None unless it is there and has the same keys as bytes."""
    backing = getattr(environment, "_data", None)
    return backing if type(backing) is dict and backing.keys() == set(map(os.fsencode, environment)) else None


_ENVIRONMENT, _BACKING_DICT = os.environ, _backing_dict(os.environ)


def cache_folder() -> Path:
    """Where compiled code is cached."""
    return Path(os.environ.get("TILERY_CACHE_DIR") or platformdirs.user_cache_dir("tilery"))


def data_folder() -> Path:
    """Where results are kept that cost too much to be deleted with the cache."""
    return platformdirs.user_data_path("tilery")


def chosen_tuning_database() -> Path | None:
    path = os.environ.get("TILERY_TUNING_DB")
    return Path(path) if path else None


def dump_folder() -> Path | None:
    """Where the program is written after every pass, if anywhere."""
    folder = os.environ.get("TILERY_DUMP")
    return Path(folder) if folder else None


def checks_eagerly() -> bool:
    """Whether to catch unrecorded writes to an NpuTensor's memory, and to wait for each launch on a GPU."""
    return os.environ.get("TILERY_CHECK", "") not in ("", "0")


def interprets() -> bool:
    """Whether tile kernels run in the interpreter. Every launch asks.

    `os.environ.get` takes 1.4 µs to miss, a quarter of a small launch, so its dict is asked first: that takes 0.1 µs.
    """
    if _BACKING_DICT is not None and os.environ is _ENVIRONMENT and b"TILERY_INTERPRET" not in _BACKING_DICT:
        return False
    return os.environ.get("TILERY_INTERPRET", "") not in ("", "0")


def default_cpu() -> str:
    """The LLVM CPU name that "native" stands for."""
    return os.environ.get("TILERY_CPU") or "native"


def thread_count() -> int:
    """The count last chosen; else TILERY_NUM_THREADS; else the available cores."""
    if _chosen_threads is not None:
        return _chosen_threads
    text = os.environ.get("TILERY_NUM_THREADS", "").strip()
    if not text:
        return available_cores()
    return whole_number(int(text) if text.isdecimal() else text, "TILERY_NUM_THREADS", 1, MAX_THREADS)


def choose_thread_count(count: int) -> None:
    global _chosen_threads
    _chosen_threads = whole_number(count, "the number of threads", 1, MAX_THREADS)


@cache
def available_cores() -> int:
    """The cores that this process may use, given its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))


def cgroup_quotas(mount: Path, membership: Path) -> Iterator[int]:
    """CPU quotas, rounded up to whole cores: those of cgroup v2 from the process's group upwards, then of v1."""
    group = Path(next((line[4:] for line in read_words(membership) if line.startswith("0::/")), ""))
    limits = [read_words(mount / folder / "cpu.max") for folder in (group, *group.parents)]
    limits.append(read_words(mount / "cpu/cpu.cfs_quota_us") + read_words(mount / "cpu/cpu.cfs_period_us"))
    for limit in limits:
        if len(limit) == 2 and limit[0].isdecimal():
            yield max(1, math.ceil(int(limit[0]) / int(limit[1])))


def read_words(path: Path) -> list[str]:
    """The words of a file under /proc or /sys; an empty list if it cannot be read."""
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
