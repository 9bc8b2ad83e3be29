"""Where the tuning database is. One in the cache folder, where earlier releases kept it, is carried over."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

from tilery.support import config, forks
from tilery.support.errors import TuningError

_NAME = "tuning.sqlite"


def tuning_database() -> Path:
    if (chosen := config.chosen_tuning_database()) is not None:
        return chosen
    path, former = config.data_folder() / _NAME, config.cache_folder() / _NAME
    if not exists(former) or (exists(path) and path.samefile(former)):
        return path
    with forks.postponed():
        from tilery.trials.database import merge  # most programs never need SQLite

    try:
        merge(former, path)
    except TuningError as problem:
        if exists(former):  # or else another process has just carried it over
            warnings.warn(f"the tuning database {former} stays in the cache folder: {problem}", stacklevel=2)
            return path if exists(path) else former
    with suppress(OSError):  # in a read-only cache it stays, and merging it again changes nothing
        former.replace(former.with_suffix(".carried-over"))
    return path


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises if it may not look)
