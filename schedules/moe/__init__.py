"""The rule for mixtures of experts."""
