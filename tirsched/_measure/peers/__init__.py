"""Other libraries' kernels for the same work. Those beyond PyTorch are optional imports."""
