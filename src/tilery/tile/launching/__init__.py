"""Compiles and launches tile kernels.

Read `kernel` first: it is `jit`. A launch sorts its `arguments`, records a `specialisation` for them, and runs that
through `compilation`, `gpu`, the `interpreter` or `export`. `operators` makes kernels into graph operators.
It may import all of `tile` but `autotuning`.
"""
