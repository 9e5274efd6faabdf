"""Attention, over whole sequences and over a cache."""
