"""Writes the tables of results in README.md and docs/performance.md from h100.json."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Groups = dict[str, list[dict[str, Any]]]
# A row belongs to the first whose pattern its workload matches.
GROUPS = {
    "GEMV, float16": "gemv:",
    "GEMV, int4": "(moe_)?gemv_q4:[^@]*$",
    "GEMM": "(grouped_)?gemm:[^@]*$",
    "GEMM, block-scaled fp8": "gemm_fp8:",
    "GEMM, int4 weights": "gemm_int4:[^@]*$",
    "attention with a sparse mask, or your own score or mask": ".*mask=1|own:(alibi|doc|softcap)",
    "attention prefill": "attention:[^@]*$|own:causal",
    "paged decode": "paged_attention:|own:uneven",
    "latent attention (MLA)": "latent_attention:",
    "mixture of experts, fp8": "moe:.*fp8",
    "mixture of experts: 16-bit, q4 and mxfp4": "moe:",
    "Mamba-2's scans": "(chunk_scan|ssd):[^@]*$",
    "gated delta rule": "gated_delta",
    "contractions through `sch.tensorize`": "own:",
    "transformers' models, unmodified": "hf:",
    "prefill: Llama-3-8B, Mamba-2 2.7B": "model:.*prefill",
    "decoding, beside only reading the weights and cache": "model:",
    "the worst of many untuned shapes": "sweep:",
    "the Ampere form, run on the H100: products": "gemm.*@a100",
    "the Ampere form, run on the H100: attention, scan": ".*@a100",
}


def grouped() -> Groups:
    groups: Groups = {name: [] for name in GROUPS}
    for row in json.loads((ROOT / "benchmarks" / "h100.json").read_bytes())["rows"]:
        name = next(name for name, pattern in GROUPS.items() if re.match(pattern, row["workload"]))
        groups[name].append(row)
    return {name: rows for name, rows in groups.items() if rows}


def figure(ratio: float) -> str:
    """A loss is bold."""
    return f"**{ratio:.2f}**" if round(ratio, 2) < 1 else f"{ratio:.2f}"


def headlines(groups: Groups) -> Iterator[str]:
    yield "| Kernel | Speed-up | Peers |\n|---|---|---|"
    for name, rows in groups.items():
        ratios = [row["peer_us"] / row["us"] for row in rows]
        ends = " to ".join(dict.fromkeys(figure(end(ratios)) for end in (min, max)))
        yield f"| {name} | {ends} | {', '.join(sorted({row['peer'] for row in rows}))} |"


def results(groups: Groups) -> Iterator[str]:
    yield "| Workload | us | Fastest peer | us | Speed-up |\n|---|--:|---|--:|--:|"
    for row in (row for rows in groups.values() for row in rows):
        ours, theirs = row["us"], row["peer_us"]
        cells = f"`{row['workload']}`", f"{ours:.1f}", row["peer"], f"{theirs:.1f}"
        yield f"| {' | '.join(cells)} | {figure(theirs / ours)} |"


def sweeps(groups: Groups) -> Iterator[str]:
    yield "| Sweep | Seed | Mean, behind itself | behind another | Worst | Its shape | Regret |"
    yield "|---|--:|--:|--:|--:|---|--:|"
    for row in (row for rows in groups.values() for row in rows if "shape" in row):
        ratios = row["mean_alone"], row["mean_behind"], row["peer_us"] / row["us"]
        name = row["workload"].removeprefix("sweep:").removesuffix(",worst")
        cells = name, row["seed"], *map(figure, ratios), f"`{row['shape']}`"
        yield f"| {' | '.join(map(str, cells))} | {row['mean_regret'] - 1:.1%} |"


def with_results(page: str) -> str:
    """Each table follows a comment with its function's name."""
    tables = {table.__name__: table for table in (headlines, results, sweeps)}

    def written(found: re.Match[str]) -> str:
        return found[1] + "".join(f"{line}\n" for line in tables[found[2]](grouped()))

    return re.sub(rf"(<!-- ({'|'.join(tables)}) -->\n)(?:\|.*\n)*", written, page)


if __name__ == "__main__":
    for path in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        path.write_text(with_results(path.read_text()))
