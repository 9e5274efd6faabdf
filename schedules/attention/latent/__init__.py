"""Latent attention: a block of keys is loaded once, and serves both products."""
