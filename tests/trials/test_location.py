"""The tuning database is in the data folder, and one in the cache folder is carried over."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from helpers.paths import SAMPLES

from tilery.support import config
from tilery.trials.location import tuning_database


@pytest.fixture
def former(tmp_path, monkeypatch):
    monkeypatch.delenv("TILERY_TUNING_DB")
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(config, "data_folder", lambda: tmp_path / "data" / "tilery")
    return shutil.copy(SAMPLES / "tuning_v1.sqlite", tmp_path / "tuning.sqlite")


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def rows(path):
    return [sorted(execute(path, f"SELECT * FROM {table}"), key=repr) for table in ("trials", "winners")]


def test_every_row_is_carried_over_once(former):
    expected = rows(former)
    path = tuning_database()
    assert path == config.data_folder() / "tuning.sqlite"
    assert rows(path) == expected == rows(former.with_suffix(".carried-over")) and all(expected)
    path.unlink()
    assert not tuning_database().exists()


def test_a_second_one_is_merged_and_the_later_rows_stay(former):
    path = tuning_database()
    execute(path, "UPDATE winners SET speedup = 7, time = time + 1")
    shutil.copy(SAMPLES / "tuning_v1.sqlite", former)
    execute(former, "UPDATE trials SET message = 'later', time = time + 1 WHERE status = 'crashed'")
    execute(former, "UPDATE trials SET cpu = 'another' WHERE status = 'ok'")
    assert execute(tuning_database(), "SELECT speedup FROM winners") == [(7,)]
    assert execute(path, "SELECT count(*), sum(message = 'later') FROM trials") == [(5, 1)]


def test_it_is_used_where_it_is_if_the_data_folder_cannot_be_made(former, tmp_path):
    (tmp_path / "data").write_text("a file")
    with pytest.warns(UserWarning, match="stays in the cache folder"):
        assert tuning_database() == former
    assert rows(former) == rows(shutil.copy(SAMPLES / "tuning_v1.sqlite", tmp_path / "sample"))


def test_a_damaged_one_is_left_as_it_is(former):
    former.write_bytes(b"no database" * 100)
    with pytest.warns(UserWarning, match="not a database"):
        tuning_database()
    assert former.read_bytes() == b"no database" * 100


def test_a_chosen_file_leaves_it_alone(former, monkeypatch, tmp_path):
    monkeypatch.setenv("TILERY_TUNING_DB", str(tmp_path / "own.sqlite"))
    assert tuning_database() == tmp_path / "own.sqlite" and former.exists()
