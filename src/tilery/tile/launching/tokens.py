"""Names for kernels, by which a traced torch program tells one from another and finds it again."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

_owners: WeakValueDictionary[str, Any] = WeakValueDictionary()
_numbers = count()


def token_for(owner: Any) -> str:
    token = f"kernel {next(_numbers)}"
    _owners[token] = owner
    return token


def owner_of(token: str) -> Any:
    return _owners[token]
