"""The function that users call, written out for each operator as `dataclasses` writes `__init__`.

Taking `*args` and `**kwargs`, and making a key of them, costs about as much as a kernel's launch.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tirsched.tir_kernels._attention.tracing import traced_mods
from tirsched.tir_kernels._operator import (
    Operator,
    Tensor,
    Tensors,
    is_tensor,
)

Values = tuple[Any, ...]  # by the operator's `names`, in order
Handler = Callable[[Values], Any]

_SOURCE = """
def make(known, checked, is_tracing, traced):
    def {name}{signature}:
        {prelude}
        values = {values},
        if is_tracing():
            return traced(values)
        try:
            key = type({first}), {first}.is_meta, {key}
            run = known(key)
        except (AttributeError, TypeError):  # no tensor, or a setting without a hash
            key = run = None
        return run(values) if run else checked(values, key)
    return {name}
"""
_TRACING = """
        if score_mod is None and mask_mod is None and aux is None:
            aux = ()
        else:
            score_mod, mask_mod, aux = traced_mods(score_mod, mask_mod, aux)
"""


def entry_point(
    operator: Operator[...],
    known: Callable[[Hashable], Handler | None],
    checked: Callable[[Values, Hashable], Any],
    is_tracing: Callable[[], bool] = lambda: False,
    traced: Handler | None = None,
) -> Callable[..., Any]:
    """A call's key holds its settings, which tensors it has, and the shapes that size the rest.

    It also tells real tensors from fake and meta ones, which must never reach a kernel.
    """
    name, parameters = operator.name, operator.signature.parameters.values()
    source = _SOURCE.format(
        name=name,
        prelude=_TRACING if "aux" in operator.signature.parameters else "",
        first=next(iter(parameters)).name,
        signature=inspect.Signature([p.replace(annotation=p.empty) for p in parameters]),
        values=", ".join(map(_value, parameters)),
        key=", ".join(filter(None, (_mark(p, p.name in operator.sized_by) for p in parameters))),
    )
    made: dict[str, Any] = {}
    exec(
        compile(source, f"<tirsched {name}>", "exec"),
        globals() | {"traced_mods": traced_mods},
        made,
    )
    return made["make"](known, checked, is_tracing, traced)


def _value(parameter: inspect.Parameter) -> str:
    name = parameter.name
    if parameter.annotation == Sequence[float] | None:  # a list has no hash
        return f"None if {name} is None else tuple({name})"
    return f"*{name}" if parameter.annotation is Tensors else name


def _mark(parameter: inspect.Parameter, sizing: bool) -> str:
    name = parameter.name
    if parameter.annotation is Tensors:
        return f"{name} and tuple([(t.dim(), t.dtype) for t in {name}])"
    if not is_tensor(parameter.annotation):
        return _value(parameter)
    if parameter.annotation is Tensor:
        return f"{name}.shape" if sizing else ""
    return f"None if {name} is None else {name}.shape" if sizing else f"{name} is None"
