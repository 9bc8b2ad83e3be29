"""GPUs, on which printed Triton kernels run. torch brings their memory, streams and CUDA graphs.

Read `device` first. `cuda` is a real GPU, and `interpreted` is Triton's interpreter on host memory, which takes the
same calls. `reports` reads what kernels leave for the host, and `spans` lets NumPy's tools see where a tensor lies.
"""
