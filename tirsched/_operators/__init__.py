"""The kernels as functions of tensors. The Relax and the PyTorch operators both wrap these."""
