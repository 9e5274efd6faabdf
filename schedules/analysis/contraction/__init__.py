"""Reads a function as a sum of products over any axes: a convolution, or an einsum."""
