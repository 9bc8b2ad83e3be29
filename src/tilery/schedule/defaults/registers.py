"""Chooses a contraction's register tile with a model of the core's throughput."""

import math
from dataclasses import dataclass

from tilery.target import Target

_FMA_PORTS, _FMA_LATENCY, _LOAD_PORTS = 2, 4, 2
_L1_WAYS, _L1_WAY_BYTES = 8, 4096


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int


def choose_tile(
    target: Target, rows: int, vectors: int, *, row_stride_bytes: int, most_accumulators: int, group: int | None
) -> RegisterTile:
    """For a result of `rows` by `vectors`. The tile's vectors must divide `group`, if that is given."""
    free = target.vector_registers - (1 if target.has_fma else 3)  # a broadcast; without FMA, also products
    # Rows that are read in place must not evict each other from L1.
    distinct_sets = _L1_WAY_BYTES // math.gcd(row_stride_bytes, _L1_WAY_BYTES)
    candidates = [
        RegisterTile(height, width)
        for width in range(1, min(vectors, 8) + 1)
        if group is None or group % width == 0
        for height in range(1, min(rows, 14, _L1_WAYS * distinct_sets) + 1)
        if (height + 1) * width <= free and height * width <= most_accumulators
    ]
    return min(candidates, key=lambda tile: _total_cycles(tile, rows, vectors))


def _total_cycles(tile: RegisterTile, rows: int, vectors: int) -> float:
    heights = ((tile.rows, rows // tile.rows), (rows % tile.rows, 1))
    widths = ((tile.vectors, vectors // tile.vectors), (vectors % tile.vectors, 1))
    return sum(down * across * _cycles(height, width) for height, down in heights for width, across in widths if height and width)


def _cycles(rows: int, vectors: int) -> float:
    """For one step of the reduction. Loads are never quite free, least of all the vectors that stream from L2."""
    return max(rows * vectors / _FMA_PORTS, _FMA_LATENCY, (rows + vectors) / _LOAD_PORTS) + 0.15 * rows + 0.2 * vectors
