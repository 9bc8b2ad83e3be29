"""Reads the YAML that users hand us, within limits that keep a malformed file from hanging the process."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from tilery.errors import brief

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
"""Counted with every alias expanded."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"the key {brief(key.value)} is repeated on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True


# YAML 1.1 reads 1e-5 as a string; people and JSON writers mean a number.
_EXPONENT_FORM = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
for _reader_or_writer in (_Loader, _Dumper):
    _reader_or_writer.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+0123456789"))


def read(text: str | bytes, error: type[Exception]) -> Any:
    """Parses one document. Bytes may be UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        _check_size(yaml.parse(text, Loader=_Loader))
        return yaml.load(text, Loader=_Loader)
    except (yaml.YAMLError, ValueError) as problem:
        raise error(f"not valid YAML: {' '.join(str(problem).split())}") from None


def write(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)


def _check_size(events: Iterable[yaml.Event]) -> None:
    values = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and the depth under each finished anchor
    opened: list[tuple[str | None, int]] = []
    depths = [0]
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            depths.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            depth = depths.pop() + 1
            anchored[anchor] = (values - before, depth)
            depths[-1] = max(depths[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = (1, 0)
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias {brief(event.anchor)} is undefined or contains itself")
            values += anchored[event.anchor][0]
            depths[-1] = max(depths[-1], anchored[event.anchor][1])
        if len(opened) + depths[-1] > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise ValueError(f"with its aliases expanded it exceeds the limit of {MAX_VALUES:,} values")
