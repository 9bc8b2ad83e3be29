"""Walks a kernel's syntax tree, evaluates what is constant, and records the rest as a tile program."""
