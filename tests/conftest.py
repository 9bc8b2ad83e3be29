import os
import random
from collections import defaultdict

import pytest

import tilery
from tilery.runtime.gpu.cuda import why_no_gpu


def pytest_addoption(parser):
    parser.addoption("--triton", action="store_true", help="compile with the triton back end instead of for the CPU")
    parser.addoption(
        "--without",
        type=lambda names: names.split(","),
        default=[],
        help="leave out the files that cannot be imported for want of these packages, and the tests that `need` them",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and any(
        f"No module named '{name}'" in report.longreprtext for name in collector.config.option.without
    ):
        return pytest.CollectReport(report.nodeid, "passed", None, [])
    return report


def pytest_configure(config):
    if config.option.triton:
        from helpers import through_triton

        config.add_cleanup((patch := pytest.MonkeyPatch()).undo)
        through_triton.prefer_a_real_gpu(patch)
        through_triton.redirect(patch)


def _is_for_another_target(item):
    given, usual = getattr(item, "callspec", None), {"cpu": "native", "backend": "llvm", "interpret": "compiled"}
    return given is not None and any(
        given.params.get(name) not in (value, None, False) for name, value in usual.items()
    )


def _needs_any(item, packages):
    """By its `needs` marker, or because it is a case for the back end of that name."""
    marked = [name for marker in item.iter_markers("needs") for name in marker.args]
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(name, str) and name in packages for name in (*marked, *given))


def _is_too_large(item):
    return item.get_closest_marker("large") is not None and why_no_gpu() is not None


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    """Of a test that is marked `sample(n)`, a fixed random n cases run in `make test`, and the rest in `make sweep`."""
    items[:] = [item for item in items if not _needs_any(item, config.option.without)]
    sampled = defaultdict(list)
    for item in items:
        if item.nodeid.startswith("tests/gpu/"):
            item.add_marker("gpu")
        if item.config.option.triton and (_is_for_another_target(item) or _is_too_large(item)):
            item.add_marker("cpu")
        if marker := item.get_closest_marker("sample"):
            sampled[(item.function, *marker.args)].append(item)
    for (_, count), cases in sampled.items():
        for item in random.Random(0).sample(cases, max(0, len(cases) - count)):
            item.add_marker("sweep")


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and run the threaded path on any machine."""
    for name in ("TILERY_CPU", "TILERY_DUMP", "TILERY_NUM_THREADS", "TILERY_CHECK", "TILERY_INTERPRET"):
        os.environ.pop(name, None)
    os.environ["TILERY_TUNING_DB"] = str(tmp_path_factory.mktemp("data") / "tuning.sqlite")
    os.environ["TILERY_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _three_threads(_private_settings):
    tilery.set_num_threads(3)
    tilery.runtime.set_current_device(None)


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """Each test has a tuning database of its own."""
    monkeypatch.setenv("TILERY_TUNING_DB", str(path := tmp_path / "tuning.sqlite"))
    return path


@pytest.fixture
def through_triton(request):
    return request.config.option.triton
