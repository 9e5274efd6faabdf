"""Prints docs/speed.svg: each row of h100.json as a dot, at its speed-up over its fastest peer."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, RIGHT, TOP, LINE = 840, 175, 560, 58, 22
WIN, LOSS, GREY = "#0b62c4", "#d1242f", "#59636e"
Row = dict[str, Any]


def family(row: Row) -> str:
    kernel = row["workload"].partition(":")[0].removeprefix("moe_").removeprefix("grouped_")
    return kernel + ", Ampere form" * row["workload"].endswith("@a100")


def speed_up(row: Row) -> float:
    return float(row["peer_us"] / row["us"])


def text(x: float, y: float, words: str, colour: str = "#1f2328", anchor: str = "start") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def chart(rows: list[Row]) -> Iterator[str]:
    families = defaultdict(list)
    for row in rows:
        families[family(row)].append(row)
    # The axis is logarithmic, so that a loss is as long as a win by the same factor.
    powers = [math.log2(speed_up(row)) for row in rows]
    low, high = min(math.floor(min(powers)), -1), max(math.ceil(max(powers)), 1)
    bottom = TOP + LINE * len(families)

    def x_of(ratio: float) -> float:
        return round(LEFT + (math.log2(ratio) - low) / (high - low) * (RIGHT - LEFT), 1)

    size = f'width="{WIDTH}" height="{bottom + 30}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    band = f'x="{LEFT}" y="{TOP}" width="{x_of(1) - LEFT}" height="{bottom - TOP}"'
    yield f'<rect {band} fill="#ffebe9"/>'
    gpus = ", ".join(sorted({row["gpu"] for row in rows}))
    yield text(12, 22, f"Speed-up over the fastest peer on {gpus}. Each dot is one shape.")
    yield text(x_of(1) - 8, TOP - 8, "slower", LOSS, "end") + text(
        x_of(1) + 8, TOP - 8, "faster", WIN
    )
    for ratio in (2.0**power for power in range(low, high + 1)):
        colour = GREY if ratio == 1 else "#d1d9e0"
        yield f'<path d="M{x_of(ratio)} {TOP}V{bottom}" stroke="{colour}"/>'
        yield text(x_of(ratio), bottom + 18, f"{ratio:g}x", GREY, "middle")
    for index, (name, members) in enumerate(families.items()):
        y, ratios = TOP + LINE * (index + 0.5), sorted(map(speed_up, members))
        yield text(LEFT - 10, y + 4, name, anchor="end")
        for ratio in ratios:
            colour = LOSS if ratio < 1 else WIN
            yield f'<circle cx="{x_of(ratio)}" cy="{y}" r="5" fill="{colour}" opacity="0.7"/>'
        ends = " to ".join(dict.fromkeys(f"{ratios[end]:.2f}" for end in (0, -1)))
        yield text(RIGHT + 14, y + 4, f"{ends}x", LOSS if ratios[0] < 1 else WIN)
        yield text(RIGHT + 112, y + 4, ", ".join(sorted({row["peer"] for row in members})), GREY)
    yield "</svg>"


print(*chart(json.loads(Path(__file__).with_name("h100.json").read_bytes())["rows"]), sep="\n")
