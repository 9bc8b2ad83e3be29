"""Lowers tile programs to Triton source. Each tile becomes a Triton tensor, and each grid a kernel.

Read `lower` first. Its passes are `prints`, `jumps` and `forwarding`. `layout` says how a tile is held, and `function`
has the state of the kernel that is being printed. `elements` prints loads, `collectives` the steps that combine a
tile's elements, and `writes` the stores and atomics, which `barriers` orders. Of `tile`, it imports only `program`.
"""
