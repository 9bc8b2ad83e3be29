"""Bridges to other frameworks.

`onnx` imports models, `aten` is the torch.compile back end, `torch` adds the npu device to torch, and `pyg` has fused
torch_geometric layers. They are independent, and each imports its framework only when it is used.
They may import any package but `cli`.
"""
