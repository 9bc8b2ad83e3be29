"""The kernels behind `tilery.scatter` and `tilery.gnn`, and their launches on NumPy arrays.

An edge is one term of a reduction, and a row is one result. Values are [batch, row or edge, feature]. Pointers (CSR)
and indices (COO) are [batch or 1, position]. Kernels specialise on dtypes, the reducer and the width. The order in
which they combine terms never depends on the number of threads, so results are deterministic.

Read `reducers` first, then `segments` (edges sorted by row) and `scatters` (edges in any order). `pointers` converts
between the two forms, and `arrays` checks operands. `graphs` sorts a graph once, for products, `edge_dots` and
`attention`. `operators` puts them into graphs, where a GPU gets `gpu_segments` and `gpu_steps`.
It may import `tile` and the layers below that.
"""
