import os

import pytest

# Ray reads these when it is imported. They keep a cluster on the loopback interface, and silent.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """The one that `compile` reads."""
    monkeypatch.setenv("TILERY_TUNING_DB", str(path := tmp_path / "tuning.sqlite"))
    return path
