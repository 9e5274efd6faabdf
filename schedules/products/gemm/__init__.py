"""Products with many rows, on tensor cores."""
