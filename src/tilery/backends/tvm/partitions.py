"""Brings a function with a partitioned loop back into the form that TVM's other primitives take."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx


def mended(module: Any, parts: Collection[str]) -> Any:
    """`parts` names the new blocks. They share their variables, and their loops start past 0."""
    function = s_tir.transform.CanonicalizeLoop()(s_tir.transform.ConvertSSA()(module))["main"]
    loops = {loop.loop_var: loop.extent for loop in _all(tirx.For, function.body)}
    rules = [(s_tir.SBlock, partial(_with_own_regions, parts)), (s_tir.SBlockRealize, partial(_closed, loops))]
    return function.with_body(tvm_ffi.structural_map(function.body, rules))


def _with_own_regions(parts: Collection[str], block: Any) -> Any:
    """A part claims that each iteration touches all of it, so a buffer or a pack there would be as large."""
    if block.name_hint not in parts:
        return block
    buffers = {region.source: region.source for region in (*block.reads, *block.writes)}
    reads, writes = s_tir.analysis.get_sblock_read_write_region(block, buffers)
    return s_tir.SBlock(block.iter_vars, reads, writes, block.name_hint, block.body, block.init)


def _closed(loops: Mapping[Any, Any], realize: Any) -> Any:
    """A buffer made inside a part is indexed by the loops outside it, which a block must name among its own."""
    block = realize.block
    outer = {each: tirx.Var(each.name, each.ty) for each in _all(tirx.Var, block.body) if each in loops}
    if not block.iter_vars or not outer:
        return realize
    added = [tirx.IterVar(ir.Range(loops[each]), own, tirx.IterVar.DataPar) for each, own in outer.items()]
    block = tvm_ffi.structural_map(block, (tirx.Var, lambda each: outer.get(each, each)))
    closed = s_tir.SBlock(
        [*block.iter_vars, *added], block.reads, block.writes, block.name_hint, block.body, block.init
    )
    return s_tir.SBlockRealize([*realize.iter_values, *outer], realize.predicate, closed)


def _all(kind: type, root: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
