"""A log folder's calibration: for each architecture, the time models' fitted constants."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from tirsched._logs.folder import CONSTANTS
from tirsched.schedules.core.targets import arch_number


def read_constants(folder: Path) -> dict[int, dict[str, float]]:
    path = folder / CONSTANTS
    try:
        held = json.loads(path.read_bytes()) if path.exists() else {}
        return {
            arch_number(arch): {name: _checked(name, value) for name, value in numbers.items()}
            for arch, numbers in held.items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}); the records load without it") from None


def _checked(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value}")
    return value


def write_constants(folder: Path, arch: int, numbers: Mapping[str, float]) -> None:
    held = read_constants(folder) | {arch: dict(sorted(numbers.items()))}
    draft = folder / f"{CONSTANTS}.new"
    draft.write_text(json.dumps({f"sm_{a}": own for a, own in held.items()}, indent=2) + "\n")
    draft.replace(folder / CONSTANTS)
