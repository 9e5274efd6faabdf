"""The flat list of calls that one run of a Relax function makes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax

_BUILTIN, _OF_THE_CACHE = "vm.builtin.", "vm.builtin.attention_kv_cache_"
POSITIONS = f"{_OF_THE_CACHE}get_query_positions"
_ON_PAGES = "attention", "self_attention", "cross_attention", "append_mla_kv", "merge_attn_output"
# With the same arguments, these give the same tensors and numbers again.
_BOOKKEEPING = (
    *("alloc_", "check_", "make_", "match_", "tuple_", "invoke_closure"),
    *("copy", "null_value", "reshape", "shape_of"),
)


class Call(NamedTuple):
    name: str
    function: Callable[..., object]
    arguments: Sequence[Any]

    @property
    def uses_cache(self) -> bool:
        return self.name.startswith(_OF_THE_CACHE)

    def run(self) -> None:
        self.function(*self.arguments)


def traced(
    library: tvm.runtime.Module, device: tvm.runtime.Device, name: str, arguments: Sequence[Any]
) -> tuple[Any, list[Call]]:
    """Runs the function. The calls hold on to its memory, so nothing else can be given that."""
    machine, calls = relax.VirtualMachine(library, device), list[Call]()

    def note(function: Any, callee: str, before: bool, result: Any, *given: Any) -> None:
        builtin = callee.removeprefix(_BUILTIN) if callee.startswith(_BUILTIN) else ""
        if not before or not callable(function) or builtin.startswith(_BOOKKEEPING):
            return
        on_pages = callee == POSITIONS or callee.removeprefix(_OF_THE_CACHE).startswith(_ON_PAGES)
        is_kernel = builtin == "call_tir_dyn" or library.implements_function(callee, True)
        if not is_kernel and not (builtin and on_pages):
            raise ValueError(f"name: {name} cannot be replayed, since it calls {callee}")
        calls.append(Call(callee, function, given))

    machine.set_instrument(note)
    return machine[name](*arguments), calls
