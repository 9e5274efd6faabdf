"""Stock Dlight as a peer, on the functions that MLC-LLM would give it."""

from typing import Any

import tvm
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

from tirsched._measure.checker import Call
from tirsched.schedules.core.stock import stock_schedule


def stock_build(func: tirx.PrimFunc) -> Call:
    target = tvm.target.Target.from_device(tvm.cuda())
    name, sch = stock_schedule(func, target)
    assert sch is not None, f"stock Dlight {name}"
    return tvm.compile(sch.mod, target).mod["main"]


def half_sum_gemv(arguments: dict[str, Any]) -> tirx.PrimFunc:
    """`gemv` or `gemv_q4` summed in 16 bits straight into the output, where Dlight is fastest."""
    m, n, k, dtype = (arguments[name] for name in ("m", "n", "k", "dtype"))
    x, r = te.placeholder((m, k), dtype, "x"), te.reduce_axis((0, k), "k")
    transposed = arguments.get("layout") == "kn"
    if group := arguments.get("group"):
        words, scales = (
            te.placeholder((n, k // 8), "uint32"),
            te.placeholder((n, k // group), dtype),
        )
        tensors = [words, scales]
        w = te.compute(
            (n, k),
            lambda j, c: _level(words[j, c // 8], c, dtype) * scales[j, c // group],
            "dequantize",
        )
    else:
        w = te.placeholder((k, n) if transposed else (n, k), dtype, "w")
        tensors = [w]
    out = te.compute((m, n), lambda i, j: te.sum(x[i, r] * (w[r, j] if transposed else w[j, r]), r))
    return te.create_prim_func([x, *tensors, out])


def _level(word: tirx.Expr, column: tirx.Expr, dtype: str) -> tirx.Expr:
    nibble = (word >> (column % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
    return nibble.astype(dtype) - tirx.const(7, dtype)


def expert_bound_gemv(arguments: dict[str, Any]) -> tirx.PrimFunc:
    """`moe_gemv` or `moe_gemv_q4` with the experts bound to blockIdx.y around an outer block."""
    experts, top_k, n, k, dtype = (arguments[a] for a in ("experts", "top_k", "n", "k", "dtype"))
    x_rows, group = arguments.get("x_rows", 1), arguments.get("group", 32)

    def row(e: tirx.Var) -> tirx.Var | int:
        return e if x_rows > 1 else 0

    @T.prim_func(s_tir=True)
    def dense(
        x: T.Buffer((x_rows, k), dtype),  # type: ignore[valid-type]
        w: T.Buffer((experts, n, k), dtype),  # type: ignore[valid-type]
        ids: T.Buffer((1, top_k), "int32"),  # type: ignore[valid-type]
        out: T.Buffer((top_k, n), dtype),  # type: ignore[valid-type]
    ) -> None:
        T.func_attr({"global_symbol": "main", "tirx.noalias": True})
        for expert in T.thread_binding(top_k, thread="blockIdx.y"):
            with T.sblock("expert"):
                e = T.axis.spatial(top_k, expert)
                for column, depth in T.grid(n, k):
                    with T.sblock("gemv"):
                        j, r = T.axis.remap("SR", [column, depth])
                        with T.init():
                            out[e, j] = T.cast(0, dtype)
                        out[e, j] += x[row(e), r] * w[ids[0, e], j, r]

    @T.prim_func(s_tir=True)
    def quantised(
        x: T.Buffer((x_rows, k), dtype),  # type: ignore[valid-type]
        words: T.Buffer((experts, n, (k + 7) // 8), "uint32"),  # type: ignore[valid-type]
        scales: T.Buffer((experts, n, (k + group - 1) // group), dtype),  # type: ignore[valid-type]
        ids: T.Buffer((1, top_k), "int32"),  # type: ignore[valid-type]
        out: T.Buffer((top_k, n), dtype),  # type: ignore[valid-type]
    ) -> None:
        T.func_attr({"global_symbol": "main", "tirx.noalias": True})
        for expert in T.thread_binding(top_k, thread="blockIdx.y"):
            with T.sblock("expert"):
                e = T.axis.spatial(top_k, expert)
                w = T.sblock_alloc_buffer((n, k), dtype)
                for column, depth in T.grid(n, k):
                    with T.sblock("dequantize"):
                        j, c = T.axis.remap("SS", [column, depth])
                        w[j, c] = (
                            _level(words[ids[0, e], j, c // 8], c, dtype)
                            * scales[ids[0, e], j, c // group]
                        )
                for column, depth in T.grid(n, k):
                    with T.sblock("gemv"):
                        j, r = T.axis.remap("SR", [column, depth])
                        with T.init():
                            out[e, j] = T.cast(0, dtype)
                        out[e, j] += x[row(e), r] * w[j, r]

    return s_tir.renew_defs(quantised if "group" in arguments else dense)
