"""Builds the functions that our rules take: in parallel, and once for all processes."""
