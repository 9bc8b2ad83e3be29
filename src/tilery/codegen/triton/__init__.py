"""Prints IR expressions as Triton source, and compiles or interprets that source.

Read `targets`, then `values` (expressions) with `helpers` (the functions that printed code calls), then `kernel`,
which compiles a printed kernel, and `interpreter`. Only `helpers` and `interpreter` import Triton at once.
Whole kernels are printed by `tilery.tile.gpu`.
"""
