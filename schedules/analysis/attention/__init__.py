"""Reads a function as attention: its operands, and all that happens to its scores."""
