"""Times each function that a model calls, on the tensors that it gets there."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tirsched._logs.reader import PathLike
from tirsched._pipeline import pipeline
from tirsched._targets import require_gpu

_RUNS = 20


def call_times(
    mod: tvm.IRModule, target: Target, logs: PathLike | None, tf32: bool, inputs: Sequence[Any]
) -> dict[str, float]:
    """Microseconds, by name. A function may change its input, so the tensors are copied first."""
    names = [symbol.name_hint for symbol in mod.functions]
    wanted = len(mod["main"].params) if "main" in names else None
    if not isinstance(inputs, Sequence) or len(inputs) != wanted:
        raise ValueError(f"inputs must be a list of main's {wanted} arguments")
    require_gpu("inputs")
    passes, device = pipeline(target, logs=logs, tf32=tf32), tvm.cuda()
    library = tvm.compile(mod, target, relax_pipeline=passes).jit()
    machine, times = relax.VirtualMachine(library, device), dict[str, float]()

    def time_first_call(func: Any, name: str, before: bool, result: Any, *arguments: Any) -> None:
        if before and name not in times and library.implements_function(name, query_imports=True):
            timer = library.imports[0].time_evaluator(name, device, number=_RUNS)
            times[name] = timer(*arguments).mean * 1e6

    machine.set_instrument(time_first_call)
    copies = (
        tvm.runtime.from_dlpack(one).copyto(device) if hasattr(one, "__dlpack__") else one
        for one in inputs
    )
    machine["main"](*copies)
    return times
