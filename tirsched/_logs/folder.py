"""A log folder's files, and its manifest."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from tirsched import tuning_logs
from tirsched.schedules.core.log_format import FORMAT

MANIFEST = "manifest.json"
CONSTANTS = "calibration.json"
WORKLOADS = "database_workload.json"
RECORDS = "database_tuning_record.json"
FAILED_SECONDS = 1e9  # MetaSchedule stores a failed run as 1e10 s

PathLike = str | os.PathLike[str]


def shipped_folders() -> list[Path]:
    root = Path(tuning_logs.__file__).parent
    return sorted(manifest.parent for manifest in root.glob(f"*/{MANIFEST}"))


def read_manifest(folder: Path) -> dict[str, Any]:
    """A folder that `tune_tir` or `tune_relax` wrote has no manifest, and gets an empty one."""
    path = folder / MANIFEST
    if not path.exists():
        return {"format": FORMAT, "runs": []}
    try:
        manifest = json.loads(path.read_bytes())
        newer, runs = manifest["format"] > FORMAT, [dict(run) for run in manifest["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); the records load without it") from None
    if newer:
        raise ValueError(
            f"{path} has format {manifest['format']}, and this release reads up to {FORMAT}"
        )
    return {**manifest, "runs": runs}


def numbered_lines(path: Path) -> list[tuple[int, bytes]]:
    """The lines that are not blank. They stay bytes, so that damage to one spares the others."""
    data = path.read_bytes() if path.exists() else b""
    encoding = json.detect_encoding(data)
    # Damage at the start can look like another encoding, but puts no zero after a later comma.
    if not encoding.startswith("utf-8") and b",\0" in data:
        raise ValueError(f"{path} must be saved as UTF-8, and is {encoding[:6].upper()}")
    lines = data.removeprefix(codecs.BOM_UTF8).splitlines()
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
