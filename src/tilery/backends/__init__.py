"""Compiling a graph, through XTC's interface: Backend, Compiler, Module, Evaluator and Executor.

Read `backend`, `compiler` and `module` in that order. `compilation` connects a graph to the compile driver, and
`compiling` is the one-call `tilery.compile`. `llvm`, `c`, `tvm`, `mlir` and `triton` are the back ends that users name.
`open_modules` and `size_options` serve graphs with open sizes, and `stored_plans` finds tuned schedules.
`evaluation` times a module, `validation` checks its results, and `explain` reports on it.
It may import `schedule` and the layers below.
"""
