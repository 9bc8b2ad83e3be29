"""ONNX's operators in terms of Tilery's, one family a file."""

from tilery.interop.onnx.operators import elementwise, indexing, layers, reductions, resizing, shapes, windows

__all__ = ["elementwise", "indexing", "layers", "reductions", "resizing", "shapes", "windows"]
