import pytest


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """The one that `compile` reads."""
    monkeypatch.setenv("TILERY_TUNING_DB", str(path := tmp_path / "tuning.sqlite"))
    return path
