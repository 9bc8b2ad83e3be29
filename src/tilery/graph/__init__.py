"""The graph IR: a DAG of tensor operators, and its division into fused kernels.

Read it in this order:

- `types`, `operator`, `node`, `tuples`, `graph`: the data model and its NumPy interpreter.
- `sizes`, `conditions`, `size_values`: open sizes. `host_operators`, `stages`: sizes and branches from data.
- `builder`, `scalars`, `subscripts`: how `tilery.op` builds a graph. `ops/` has the operators, a file for each family.
- `bodies`, `if_conversion`: the body of a loop. Its operators are in `ops/loops`.
- `opaque`, `expansion`: operators that bring their own loops, and those that decompose into others.
- `parallel_steps`: the form in which an opaque operator reaches a GPU.
- `fusion`, `fused_kernel`, `deferred_inlining`: which nodes share a loop nest.
- `writer`, `reader`, `topological_sort`: graph files. `operation`: XTC's view of an operator.

It may import `support`, `ir`, `arrays` and `codegen`. Loops are chosen later, in `schedule`.
"""
