"""What `tilery.scatter` and `tilery.gnn` share: the way from users' arrays to the sparse kernels, and gradients.

Read `adapters` and `dispatch`, which let one function serve NumPy, torch and the NPU; then `shapes`, which checks
and flattens the arguments; then `torch_ops`, `gradients` and `torch_adapter`, which are imported only with torch.
`reductions`, `composite` and `gathers` have the functions behind both interfaces. `shortcuts` takes the usual
calls past all that, with its gradients in `autograd`; `attention` serves torch_geometric's layers, and `on_gpu`
CUDA tensors. It may import `kernels`, `backends` and the layers below.
"""
