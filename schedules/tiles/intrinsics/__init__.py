"""Tensor intrinsics: tile parts behind the plain loops that they stand for."""
