"""Draws docs/speed.svg: each row of h100.json as a dot, at its speed-up over its fastest peer."""

import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
WIN, LOSS = "#0b62c4", "#d1242f"

rows = json.loads((HERE / "h100.json").read_bytes())["rows"]
speed_ups, peers = defaultdict(list), defaultdict(set)
for row in rows:
    kernel = row["workload"].partition(":")[0].removeprefix("moe_").removeprefix("grouped_")
    family = kernel + ", Ampere form" * row["workload"].endswith("@a100")
    speed_ups[family].append(row["peer_us"] / row["us"])
    peers[family].add(row["peer"])

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tirsched"})
figure, axes = plt.subplots(figsize=(10, 1.2 + 0.27 * len(speed_ups)), layout="constrained")
for family, ratios in speed_ups.items():
    colours = [LOSS if ratio < 1 else WIN for ratio in ratios]
    axes.scatter(ratios, [family] * len(ratios), c=colours, alpha=0.7)
    ends = " to ".join(dict.fromkeys(f"{end(ratios):.2f}" for end in (min, max)))
    note = f"{ends}x  {', '.join(sorted(peers[family]))}"
    axes.annotate(note, (1.02, family), xycoords=("axes fraction", "data"), va="center")
axes.set_xscale("log", base=2)  # so that a loss is as long as a win by the same factor
axes.xaxis.set_major_formatter("{x:g}x")
axes.axvline(1, color="grey", zorder=0)
axes.invert_yaxis()
gpus = ", ".join(sorted({row["gpu"] for row in rows}))
figure.suptitle(f"Speed-up over the fastest peer on {gpus}. Each dot is one shape.")

if __name__ == "__main__":
    figure.savefig(HERE.parent / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})
