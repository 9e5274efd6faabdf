"""Checking and timing kernels. PyTorch is optional, so this file must not import it."""

import importlib.util


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise RuntimeError(f"{purpose} needs PyTorch: install tirsched[torch]")
