"""The grid of a launch, which stands in the brackets of `kernel[...]`, and its hints for a GPU."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from tilery.support.errors import ArgumentError, brief, choices
from tilery.support.integer_checks import whole_number
from tilery.tile.language.control import MAX_GRID_AXES
from tilery.tile.launching.placeholders import RunTimeSize
from tilery.tile.program.steps import MAX_BLOCKS, GpuHints

HINT_NAMES = ("num_warps", "num_stages")
"""The keywords of a launch that say how a GPU runs a block, as in Triton. A CPU ignores them."""
_WARPS, _MAX_STAGES = (1, 2, 4, 8, 16, 32), 16

LaunchGrid: TypeAlias = int | tuple[Any, ...] | None
"""The blocks on each axis, or None for one on each core. An int is one axis that is not empty: the usual case."""


def as_grid(given: Any, kernel_name: str) -> LaunchGrid:
    if given is None:
        return None
    what, sizes = f"{kernel_name}: the number of blocks", given if isinstance(given, tuple | list) else [given]
    if not 1 <= len(sizes) <= MAX_GRID_AXES:
        raise ArgumentError(f"{kernel_name}: a grid has 1 to {MAX_GRID_AXES} axes, got {len(sizes)}")
    grid = tuple([each if isinstance(each, RunTimeSize) else whole_number(each, what, 0, MAX_BLOCKS) for each in sizes])
    if isinstance(total := math.prod(grid), int) and total > MAX_BLOCKS:
        raise ArgumentError(f"{what} is at most {MAX_BLOCKS:,} in all, got {total:,} from the grid {grid}")
    return total if len(grid) == 1 and isinstance(total, int) and total else grid


def flattened(grid: int | Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The number of blocks, and the sizes that compiled code takes besides. For one axis it needs none."""
    if isinstance(grid, int):
        return grid, ()
    return (grid[0], ()) if len(grid) == 1 else (math.prod(grid), grid)


def hints_in(keywords: Mapping[str, Any], parameters: Collection[str], kernel_name: str) -> GpuHints:
    """A keyword that names one of the kernel's parameters is no hint."""
    warps, stages = (None if name in parameters else keywords.get(name) for name in HINT_NAMES)
    if warps is not None and (warps := whole_number(warps, f"{kernel_name}: num_warps", 1, _WARPS[-1])) not in _WARPS:
        raise ArgumentError(f"{kernel_name}: num_warps must be one of {choices(_WARPS)}, got {brief(warps)}")
    return GpuHints(
        warps, None if stages is None else whole_number(stages, f"{kernel_name}: num_stages", 1, _MAX_STAGES)
    )
