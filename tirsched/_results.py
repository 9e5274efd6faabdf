"""The results file of `tirsched bench --json`."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any


def read_rows(path: Path) -> dict[str, dict[str, Any]]:
    if not path.parent.is_dir():
        raise ValueError(f"--json: the folder {path.parent} does not exist")
    if not path.exists():
        return {}
    try:
        return {row["workload"]: row for row in json.loads(path.read_bytes())["rows"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"--json: {path} is not a results file ({error!r})") from None


def update_row(path: Path, row: dict[str, Any]) -> None:
    rows = read_rows(path) | {row["workload"]: {**row, "commit": _commit()}}
    draft = path.with_name(f"{path.name}.new")
    draft.write_text('{"rows": [\n' + ",\n".join(map(json.dumps, rows.values())) + "\n]}\n")
    draft.replace(path)


def _commit() -> str:
    """The checkout's commit. A copy without its history can name it in TIRSCHED_COMMIT."""
    root = Path(__file__).parents[1]
    if "TIRSCHED_COMMIT" not in os.environ and (root / ".git").exists():
        command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return os.environ.get("TIRSCHED_COMMIT", "unknown")
