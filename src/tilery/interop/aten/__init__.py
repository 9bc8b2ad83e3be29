"""The torch.compile back end: an importer of ATen graphs, which AOTAutograd makes of a program and of its gradient.

Read in this order:

    backend        the entry point, with its options and torch's decompositions
    table          the table from ATen onto `tilery.op`, whose entries are in `operators`
    metadata       types, sizes and layouts, from torch's fake tensors
    translation    applies the table to the nodes of a graph
    partitioning   decides which nodes are compiled together, and which run in torch
    program        the Python function that calls those parts and torch in turn
    parts          compiles one part and calls it
    weights        when a part's parameters are packed

It imports torch, and may import any package but `cli`.
"""
