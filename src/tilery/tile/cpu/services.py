"""Lowers the steps that compute nothing: checks and prints, which call the runtime library, and prefetches."""

import json

import numpy as np

from tilery.ir import build
from tilery.ir.expressions import Buffer, Var, ceil_div
from tilery.ir.statements import Allocate, Block, Break, Prefetch, Service, Store, branch, loop
from tilery.support.dtypes import INT64, UINT64
from tilery.support.target import CACHE_LINE
from tilery.tile.program.steps import Check, PrefetchTile, Print

_PREFETCH_UNROLL = 16


def check(step: Check, record: Buffer, exit_label: Var) -> Block:
    """A failed check writes its number, from 1, and its two values to the call's record, and leaves the block."""
    assert len(step.values) <= 2, "a CPU's record holds two values"
    words = [build.index(step.failure + 1), *step.values, build.index(0), build.index(0)][:3]
    report = Service("fail", record, tuple(build.cast(word, INT64) for word in words))
    return branch(step.condition, (), (report, Break(exit_label)))


def prefetch(step: PrefetchTile) -> Block:
    """One prefetch instruction for each cache line of each row."""
    per_line = CACHE_LINE // step.buffer.dtype.size
    counts = [*step.shape[:-1], *(ceil_div(size, per_line) for size in step.shape[-1:])]
    counters = [build.counter("line", count) for count in counts]
    indices = [*counters[:-1], *(counter * per_line for counter in counters[-1:])]
    offset = sum((index * stride for index, stride in zip(indices, step.strides, strict=True)), step.start)
    block: Block = (Prefetch(step.buffer, (offset,)),)
    for counter, count in zip(counters[::-1], counts[::-1], strict=True):
        block = loop(counter, build.index(count), block, "unrolled", _PREFETCH_UNROLL if counter is counters[-1] else 1)
    return block


def print_value(value: Buffer) -> Service:
    """Hands the runtime one value of a line that is to be printed."""
    return _print_service(value, is_layout=False)


def print_line(step: Print) -> Block:
    """Makes the runtime print the values that it was handed. The line's texts, dtypes and shapes go to it as JSON."""
    layout = [part if isinstance(part, str) else [part.dtype.name, part.shape] for part in step.parts]
    text = json.dumps(layout).encode()
    words = np.frombuffer(text + b" " * (-len(text) % 8), np.uint64).tolist()
    buffer = Buffer("layout", UINT64, (len(words),), "local")
    stores = [Store(buffer, (build.index(at),), build.const(word, UINT64)) for at, word in enumerate(words)]
    return Allocate(buffer), *stores, _print_service(buffer, is_layout=True)


def _print_service(buffer: Buffer, *, is_layout: bool) -> Service:
    return Service("print", buffer, (build.index(buffer.nbytes), build.index(int(is_layout))))
