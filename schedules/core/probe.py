"""Runs a small function that has threads on the CPU, to see what it computes."""

from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require

Run = Callable[..., list[np.ndarray]]  # from each tensor's contents before, to those after


def on_cpu(tensors: Sequence[Buffer], body: Stmt) -> Run:
    """Its threads run one after another, so they must share nothing."""

    def serial(loop: tirx.For) -> Stmt:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    def without_hint(call: ir.Call) -> tirx.Expr:
        name = ex.function_name(call)
        hints = {"tvm_storage_sync": ex.i32(0), "tvm_thread_invariant": [*call.args, None][0]}
        return hints.get(name, call)

    def inside(store: tirx.BufferStore) -> Stmt:
        """MLC-LLM's top-k stores before the start of an array, which a GPU's compiler drops."""
        before = any((ex.static(index) or 0) < 0 for index in store.indices)
        return tirx.Evaluate(0) if before else store

    for kind, change in ((tirx.For, serial), (ir.Call, without_hint), (tirx.BufferStore, inside)):
        body = ex.rewrite(body, kind, change)
    require(ex.is_pure(body), "it calls functions that have effects")
    func = tirx.PrimFunc(tensors, body).with_attr({"global_symbol": "main", "s_tir": True})
    with tvm.target.Target("llvm") as target, tvm.transform.PassContext():
        main = tvm.compile(func, target).mod["main"]

    def run(*contents: np.ndarray) -> list[np.ndarray]:
        pairs = zip(contents, tensors, strict=True)
        arguments = [tvm.runtime.tensor(one.astype(str(like.dtype))) for one, like in pairs]
        main(*arguments)
        return [one.numpy().astype("float64") for one in arguments]

    return run
