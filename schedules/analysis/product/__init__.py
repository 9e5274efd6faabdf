"""Recognising a matrix product, with whatever is fused around it, by its structure."""
