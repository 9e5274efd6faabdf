"""The rule for Mamba-2's scan."""
