"""Runs the tests that need none of some packages, although their files import them.

A test's own `import torch` gets a stand-in, which leaves the test out as soon as it is used. Tilery gets no stand-in,
so a stray import there still fails.
"""

import builtins
from importlib.util import find_spec
from pathlib import Path

import pytest

_TESTS = Path(__file__).parent.parent


class _StandIn:
    def __getattr__(self, name):
        if name.startswith(("__", "_pytest", "pytest")):
            raise AttributeError(name)
        return self._use() if _is_running else self  # a list of cases may name its functions

    def _use(self, *_, **__):
        pytest.skip("it needs a package that --without names", allow_module_level=True)

    __call__ = __mro_entries__ = __getitem__ = _use


_is_running = False


def stand_in_for(packages, patch):
    absent, usual = {name for name in packages if find_spec(name) is None}, builtins.__import__

    def importing(name, scope=None, *rest, **keywords):
        if name.partition(".")[0] in absent and Path((scope or {}).get("__file__", "")).is_relative_to(_TESTS):
            return _StandIn()
        return usual(name, scope, *rest, **keywords)

    patch.setattr(builtins, "__import__", importing)


def start_running():
    global _is_running
    _is_running = True
