"""A traced schedule as a Python program, to read, edit and run."""

import re

from tvm import tirx
from tvm.target import Target

from tirsched import schedules
from tirsched._workload import Workload
from tirsched.tir_kernels._spec import KERNELS

_IMPORTS = """from typing import TypeVar

import tvm
from tirsched import schedules, tir_kernels
from tvm.script import tirx as T
"""


def trace_script(functions: dict[str, tirx.PrimFunc | Workload], target: Target) -> str:
    """It leaves the schedules in `scheduled`. Raises `ValueError` if no function has a trace."""
    parts, reasons = [], []
    for name, source in functions.items():
        func = source.func() if isinstance(source, Workload) else source
        try:
            instructions = schedules.traced(func, target).trace.as_python()
        except ValueError as reason:
            reasons.append(f"{name}: {reason}")
            continue
        names = " ".join(dict.fromkeys(re.findall(r"tirsched_\w+", "\n".join(instructions))))
        lines = [
            f"func = {_source_of(source)}",
            *[f"schedules.intrinsics.register({names!r})"] * bool(names),
        ]
        lines += [
            f"sch = scheduled[{name!r}] = tvm.s_tir.Schedule(schedules.prepare(func, target))",
            *instructions,
        ]
        parts.append("\n".join(lines))
    if not parts:
        raise ValueError(f"--stage trace: {'; '.join(reasons) or 'the module has no kernel'}")
    start = f"target, scheduled = tvm.target.Target({str(target)!r}), {{}}"
    return "\n\n".join([_IMPORTS.rstrip(), start, *parts])


def _source_of(source: tirx.PrimFunc | Workload) -> str:
    if isinstance(source, Workload):
        defaults = KERNELS[source.kernel].defaults.items()
        given = (
            f"{name}={value!r}"
            for name, value in source.arguments.items()
            if (name, value) not in defaults
        )
        return f"tir_kernels.{source.kernel}({', '.join(given)})"
    lines = source.with_attr("global_symbol", "main").script().splitlines(keepends=True)
    text = "".join(f"    {line!r}\n" for line in lines)
    return f"tvm.script.from_source(\n{text}    , {{'T': T, 'TypeVar': TypeVar}}\n)"
