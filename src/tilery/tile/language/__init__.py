"""The functions that kernels are written with. They check their arguments and act on the current machine."""
