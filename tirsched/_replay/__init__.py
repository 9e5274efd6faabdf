"""Replays a decoding step as a CUDA graph."""
