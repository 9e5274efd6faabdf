"""Prints the table of results in docs/performance.md from h100.json."""

import json
from pathlib import Path

print("| Workload | us | Fastest peer | us | Speed-up |\n|---|--:|---|--:|--:|")
for row in json.loads(Path(__file__).with_name("h100.json").read_bytes())["rows"]:
    ours, theirs = row["us"], row["peer_us"]
    print(
        f"| `{row['workload']}` | {ours:.1f} | {row['peer']} | {theirs:.1f} | {theirs / ours:.2f} |"
    )
