"""The kernels behind `tilery.scatter` and `tilery.gnn`, and their launches on NumPy arrays.

Values are [batch, row, feature]. Pointers and indices are [batch or 1, position]. Kernels specialise on dtypes,
the reducer and the width. The order in which they combine terms never depends on the threads.
"""
