"""Grouped products and top-k that arrive with their threads, as MLC-LLM's do."""
