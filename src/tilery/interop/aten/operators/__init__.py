"""The entries of the table, one file for each family. Importing this package adds them all."""

from tilery.interop.aten.operators import (
    creation,
    elementwise,
    indexing,
    layers,
    norms,
    reductions,
    shapes,
    sparse,
    windows,
)

__all__ = ["creation", "elementwise", "indexing", "layers", "norms", "reductions", "shapes", "sparse", "windows"]
