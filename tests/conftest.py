import os
import random
from collections import defaultdict

import pytest
from helpers import absent

import tilery
from tilery.runtime.gpu.cuda import why_no_gpu


def pytest_addoption(parser):
    parser.addoption("--triton", action="store_true", help="compile with the triton back end instead of for the CPU")
    parser.addoption("--third", metavar="SEED", help="of each test's cases, run the third that this seed picks")
    parser.addoption(
        "--without",
        type=lambda names: names.split(","),
        default=[],
        help="leave out the tests that need one of these packages",
    )


def pytest_collection_finish():
    absent.start_running()


def pytest_configure(config):
    config.add_cleanup((patch := pytest.MonkeyPatch()).undo)
    if config.option.without:
        absent.stand_in_for(config.option.without, patch)
    if config.option.triton:
        from helpers import through_triton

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


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    _mark(items)
    yield  # `-m` selects
    kept = [item for item in items if not _needs_any(item, config.option.without)]
    kept = _thinned(kept, config.option.third) if config.option.third else kept
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _thinned(items, seed):
    cases, dropped = defaultdict(list), set()
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        dropped.update(random.Random(seed).sample(own, len(own) * 2 // 3))
    return [item for item in items if item not in dropped]


def _mark(items):
    """Of a test that is marked `sample(n)`, a fixed random n cases run in `make test`, and the rest in `make sweep`."""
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
