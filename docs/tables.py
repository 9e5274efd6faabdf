"""Writes the manual's tables from the kernels' specs, under each `<!-- KIND: NAME... -->`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tirsched import relax_ops
from tirsched.tir_kernels._options import Choice, Letters
from tirsched.tir_kernels._spec import KERNELS, Spec


def tensors_of(spec: Spec) -> str:
    """With the defaults. `?` marks one that some option adds."""

    def shapes(arguments: dict[str, Any]) -> dict[str, str]:
        return {one.name: ",".join(one.shape.split()) for one in spec.parameters(arguments)}

    units = (getattr(option, "unit", 1) for option in spec.options.values())
    named = {unit: 2 for unit in units if isinstance(unit, str)}  # so that shapes show `kv_heads`
    fullest = usual = dict.fromkeys(spec.options, 2) | spec.defaults | named
    shown = shapes(usual)
    for name, option in spec.options.items():
        values = (
            option.values if isinstance(option, Choice) else [True] * isinstance(option, Letters)
        )
        for value in values:
            if shapes(fullest | {name: value}).keys() > shapes(fullest).keys():
                fullest, shown = fullest | {name: value}, shapes(usual | {name: value}) | shown
    return ", ".join(f"{n}[{shown[n]}]" + "?" * (n not in shapes(usual)) for n in shapes(fullest))


def tensors(names: list[str]) -> Iterator[str]:
    yield "| Kernel | Tensors, in call order |\n|---|---|"
    yield from (f"| `{name}` | `{tensors_of(KERNELS[name])}` |" for name in names)


def arguments(names: list[str]) -> Iterator[str]:
    yield "| Argument | Meaning | Values | Only in |\n|---|---|---|---|"
    rows: dict[tuple[str, str, str], list[str]] = {}
    for spec in (KERNELS[name] for name in names):
        for name, option in spec.options.items():
            shown = f"{name}={spec.defaults[name]!r}" if name in spec.defaults else name
            rows.setdefault((shown, option.meaning, option.limit), []).append(f"`{spec.name}`")
    for (shown, meaning, limit), kernels in rows.items():
        only = ", ".join(kernels) * (len(kernels) < len(names))
        yield f"| `{shown}` | {meaning} | {limit} | {only} |".replace("'", '"', 2 * ("'" in shown))


def operators(names: list[str]) -> Iterator[str]:
    yield "| Operator | By position | By keyword |\n|---|---|---|"
    for name in relax_ops.__all__:
        parameters = inspect.signature(getattr(relax_ops, name)).parameters.values()
        cells = (
            ", ".join(f"`{p.name}`" for p in parameters if (p.kind is p.KEYWORD_ONLY) == keyword)
            for keyword in (False, True)
        )
        yield f"| `{name}` | {' | '.join(cells)} |"


def with_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        make = {"tensors": tensors, "arguments": arguments, "operators": operators}[found[2]]
        return found[1] + "".join(f"{line}\n" for line in make(found[3].split()))

    return re.sub(r"(<!-- (\w+):(.*)-->\n)(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_tables(path.read_text()))
