"""Checking and timing kernels. This is the only part of tirsched that needs PyTorch."""

import importlib.util


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise RuntimeError(f"{purpose} needs PyTorch: install tirsched[torch]")
