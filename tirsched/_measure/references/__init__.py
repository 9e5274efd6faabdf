"""Inputs and plain PyTorch references. They import nothing of the kernels that they check."""
