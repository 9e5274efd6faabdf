"""What puts our kernels into a Relax module."""
