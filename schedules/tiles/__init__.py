"""The parts from which template rules compose their kernels."""
