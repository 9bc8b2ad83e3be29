"""The tuning database, an SQLite file. Each change is one transaction, so a kill loses only the running trial."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilery.support.errors import TuningError, brief
from tilery.trials.conditions import Conditions
from tilery.trials.records import Trial, Winner

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"Tlry", "big")
_BUSY_SECONDS = 30
_CLAIM_SECONDS = 600
"""An older claim is taken to be that of a tuner that was killed, and may be taken over."""
_KEY_COLUMNS = "computation TEXT NOT NULL, cpu TEXT NOT NULL, threads INTEGER NOT NULL, compiler TEXT NOT NULL"
_SCHEMA = (
    f"""CREATE TABLE trials (
        {_KEY_COLUMNS}, candidate TEXT NOT NULL, kernel TEXT NOT NULL, choices TEXT NOT NULL, status TEXT NOT NULL,
        seconds REAL, speedup REAL, message TEXT NOT NULL, time REAL NOT NULL,
        PRIMARY KEY (computation, cpu, threads, compiler, candidate))""",
    f"""CREATE TABLE winners (
        {_KEY_COLUMNS}, candidate TEXT, choices TEXT NOT NULL, speedup REAL NOT NULL, trials INTEGER NOT NULL,
        rivals TEXT NOT NULL, time REAL NOT NULL,
        PRIMARY KEY (computation, cpu, threads, compiler))""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_JSON_COLUMNS = {"choices": dict, "rivals": list}
_COLUMN_TYPES: dict[str, Any] = {
    **_JSON_COLUMNS,
    "candidate": str | None,
    "seconds": float | None,
    "speedup": float | None,
    "trials": int,
}
"""What a decoded column must hold. The columns not listed hold text."""
_KEY = ":computation, :cpu, :threads, :compiler"
_MATCHES = f"(computation, cpu, threads, compiler) = ({_KEY})"


class Database:
    """The rows of one file that were measured under these conditions. A `computation` is the hash of what was tuned.

    It keeps no connection open, so threads, forked children and other tuners may share the file.
    """

    def __init__(self, path: Path, conditions: Conditions) -> None:
        self.path, self._conditions = path, conditions

    def create(self) -> None:
        """Creates the file, or checks that an existing one can be used, before any time is spent on trials."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as problem:
            raise TuningError(f"the tuning database {self.path} cannot be made: {problem.strerror}") from None
        with self._transaction(writes=True):
            pass

    def trials(self, computation: str) -> list[Trial]:
        """The finished trials, oldest first."""
        query = f"""SELECT kernel, candidate, choices, status, seconds, speedup, message FROM trials
                    WHERE {_MATCHES} AND status != 'running' ORDER BY time"""
        return [Trial(*row) for _, row in self._select(query, [computation])]

    def claim(self, computation: str, candidate: str) -> bool:
        """Marks a candidate as running. Returns False if some tuner has tried it, or is trying it."""
        statement = f"""INSERT INTO trials VALUES ({_KEY}, :candidate, '', '{{}}', 'running', NULL, NULL, '', :time)
                        ON CONFLICT DO UPDATE SET time = :time
                        WHERE status = 'running' AND time < :time - {_CLAIM_SECONDS}"""
        return self._change(statement, computation, candidate=candidate) > 0

    def release(self, computation: str, candidate: str) -> None:
        """Withdraws a claim whose trial was never finished."""
        statement = f"DELETE FROM trials WHERE {_MATCHES} AND candidate = :candidate AND status = 'running'"
        self._change(statement, computation, candidate=candidate)

    def record(self, computation: str, trial: Trial) -> None:
        values = ":candidate, :kernel, :choices, :status, :seconds, :speedup, :message, :time"
        self._change(f"REPLACE INTO trials VALUES ({_KEY}, {values})", computation, **vars(trial))

    def record_winner(self, computation: str, winner: Winner) -> None:
        values = ":candidate, :choices, :speedup, :trials, :rivals, :time"
        self._change(f"REPLACE INTO winners VALUES ({_KEY}, {values})", computation, **vars(winner))

    def winners(self, computations: Iterable[str]) -> dict[str, Winner]:
        query = f"SELECT candidate, choices, speedup, trials, rivals FROM winners WHERE {_MATCHES}"
        return {computation: Winner(*row) for computation, row in self._select(query, computations)}

    def winning_choices(self, computation: str) -> list[Mapping[str, Any]]:
        """The choices that have won under any conditions, the latest first."""
        query = "SELECT choices FROM winners WHERE computation = :computation ORDER BY time DESC"
        return [choices for _, (choices,) in self._select(query, [computation])]

    def _select(self, query: str, computations: Iterable[str]) -> list[tuple[str, list[Any]]]:
        with self._transaction(writes=False) as connection:
            wanted = () if self._is_empty(connection) else computations
            connection.row_factory = _decoded
            return [(each, row) for each in wanted for row in connection.execute(query, self._parameters(each))]

    def _parameters(self, computation: str, **values: Any) -> dict[str, Any]:
        stored = {name: _encoded(value) for name, value in values.items()}
        return {"computation": computation, **asdict(self._conditions), "time": time.time(), **stored}

    def _change(self, statement: str, computation: str, **values: Any) -> int:
        with self._transaction(writes=True) as connection:
            return connection.execute(statement, self._parameters(computation, **values)).rowcount

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[sqlite3.Connection]:
        address = f"{self.path.absolute().as_uri()}?mode={'rwc' if writes else 'rw'}"
        try:
            with closing(sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)) as connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                for statement in _SCHEMA if writes and self._is_empty(connection) else ():
                    connection.execute(statement)
                yield connection
                connection.execute("COMMIT")
        except (sqlite3.Error, ValueError, TypeError) as problem:
            raise TuningError(f"the tuning database {self.path} cannot be used: {problem}") from None

    def _is_empty(self, connection: sqlite3.Connection) -> bool:
        """Whether the file has no tables yet. Raises if it is not a tuning database of this format."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = connection.execute(query).fetchone()
        if (application, version, tables) == (0, 0, 0):
            return True
        if application != _APPLICATION:
            raise TuningError(f"{self.path} is another program's database; choose another file")
        if version != FORMAT_VERSION:
            raise TuningError(f"{self.path} has format version {version}; this Tilery reads {FORMAT_VERSION}")
        return False


def merge(source: Path, target: Path) -> None:
    """Adds all of one file's rows to another, in one transaction. Of two rows for the same thing the later stays."""
    given, kept = (Database(path, Conditions("", 0, "")) for path in (source, target))
    with given._transaction(writes=False) as connection:
        tables = () if given._is_empty(connection) else ("trials", "winners")
        rows = {table: connection.execute(f"SELECT * FROM {table}").fetchall() for table in tables}
    kept.create()
    with kept._transaction(writes=True) as connection:
        for table, own in rows.items():
            columns = [name for _, name, *_ in connection.execute(f"PRAGMA table_info({table})")]
            connection.executemany(
                f"""INSERT INTO {table} VALUES ({", ".join("?" * len(columns))})
                    ON CONFLICT DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in columns)}
                    WHERE excluded.time > time""",
                own,
            )


def _decoded(cursor: sqlite3.Cursor, row: tuple[Any, ...]) -> list[Any]:
    """A row factory that parses the JSON columns and checks types, since SQLite lets any column hold anything."""
    values = []
    for (name, *_), stored in zip(cursor.description, row, strict=True):
        value = json.loads(stored) if name in _JSON_COLUMNS else stored
        if not isinstance(value, _COLUMN_TYPES.get(name, str)):
            raise ValueError(f"a row has {brief(stored)} as its {name}")
        values.append(value)
    return values


def _encoded(value: Any) -> Any:
    if isinstance(value, str):  # a name may hold half a surrogate pair
        return value.encode(errors="backslashreplace").decode()
    return json.dumps(value, default=repr) if isinstance(value, Mapping | list | tuple) else value
