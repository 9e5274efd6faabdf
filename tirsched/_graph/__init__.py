"""Decides which of a model's operators share a kernel."""
