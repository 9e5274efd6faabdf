"""Norms, activations, rotary embedding and copies: what lies between a model's products."""
