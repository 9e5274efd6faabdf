"""Reads a function's meaning, or declines it with the reason."""
