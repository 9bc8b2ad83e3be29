"""Performance counters. Where the system refuses an event, the tests check what is said instead."""

import errno
import mmap
import os
import threading
import warnings
from pathlib import Path

import pytest
from helpers.harness import matmul_backend

import tilery
from tilery.codegen.loader import counters
from tilery.codegen.loader.counters import Counters, Reading, estimated_count
from tilery.codegen.loader.events import attributes_of

PAGES = 500


def touch_new_pages():
    with mmap.mmap(-1, PAGES * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(PAGES)


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_the_page_faults_of_all_threads_are_counted_from_the_start():
    go = threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), touch_new_pages()))
    other.start()
    before = open_files()
    with Counters(["page-faults"]) as counting:
        touch_new_pages()
        counting.start()
        go.set()
        touch_new_pages()
        other.join()
        (count,) = counting.counts()
    assert open_files() == before
    if count is None:
        assert "perf_event_open" in counting.report()
    else:
        assert 2 * PAGES <= count < 2.5 * PAGES and counting.report() == ""


def test_each_repeat_gives_each_event_in_order_or_says_why_not():
    events = ["clocks", "no such event", "instructions", "page-faults"]
    evaluator = matmul_backend().get_compiler().compile().get_evaluator(2, 5000, 0, True, pmu_counters=events)
    with pytest.warns(UserWarning, match="cannot count 'no such event': not a generic event") as caught:
        results, code, message = evaluator.evaluate()
    assert (code, len(results), message) == (0, 8, str(caught[0].message))
    refused = " ".join(line.partition(": ")[0] for line in message.splitlines())
    for name, count in zip(events * 2, results, strict=True):
        assert count == -1 if repr(name) in refused else count < 1 if name == "page-faults" else count > 10


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (errno.EACCES, "permission denied. kernel.perf_event_paranoid is"),
        (errno.ENOENT, "no such hardware counter"),
        (errno.EMFILE, "ulimit -n"),
        (errno.ENOSYS, "perf_event_open failed: " + os.strerror(errno.ENOSYS)),
    ],
)
def test_a_refusal_is_explained_once_for_all_its_events(code, advice, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(counters, "_perf_event_open", refuse)
    evaluator = matmul_backend().get_compiler().compile().get_evaluator(min_repeat_ms=0, pmu_counters=["cycles", "r1"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results, _, message = evaluator.evaluate()
    assert results == [-1, -1] and message.startswith("cannot count 'cycles', 'r1': ") and advice in message


def test_a_multiplexed_count_is_scaled_and_one_that_never_ran_is_none():
    starts = [Reading(10, 100, 50), Reading(0, 0, 0)]
    assert estimated_count(starts, [Reading(30, 400, 100), Reading(5, 100, 50)]) == 100
    assert estimated_count(starts, [Reading(10, 400, 50), Reading(0, 0, 0)]) is None


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *[("cycles", (0, 0)), ("instructions", (0, 1)), ("cache_misses", (0, 3)), ("branches_misses", (0, 5))],
        *[("ref-cycles", (0, 9)), ("clocks", (1, 0)), ("context_switches", (1, 3)), ("migrations", (1, 4))],
        *[("L1-dcache-load-misses", (3, 0x10000)), ("LLC-stores", (3, 0x102)), ("r01d1", (4, 0x1D1))],
    ],
)
def test_events_have_the_numbers_of_the_kernels_header(name, encoding):
    attributes = attributes_of(name)
    assert (attributes.type, attributes.config, attributes.size) == (*encoding, 112)


def test_libpfm_encodes_the_names_that_it_knows():
    try:
        attributes = attributes_of("perf::PERF_COUNT_SW_PAGE_FAULTS")
    except tilery.TileryError as error:
        assert "need libpfm4" in str(error)
    else:
        assert (attributes.type, attributes.config) == (1, 2)


def test_one_name_is_no_list():
    with pytest.raises(tilery.ArgumentError, match="a list of names"):
        matmul_backend().get_compiler().compile().get_evaluator(pmu_counters="cycles")
