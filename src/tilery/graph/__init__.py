"""Graphs of operators: their types, their construction, their files, and their division into kernels."""
