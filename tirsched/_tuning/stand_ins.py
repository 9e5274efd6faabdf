"""For one kernel of a model's function, a workload like it that has inputs and a reference."""

import dataclasses
import inspect
import json
from typing import Any

from tvm import tirx

from tirsched import tir_kernels
from tirsched._workload import Workload, parse_workload
from tirsched.schedules._attention.rule import AttentionCase
from tirsched.schedules._gemm.case import GemmCase
from tirsched.schedules._gemv.rule import GemvCase
from tirsched.schedules._rule import Case
from tirsched.tir_kernels._arguments import IDENTITY

_BATCH, _SEQ, _EXPERTS = 8, 2048, 8  # for what the function leaves open
_NO_COST = ("scale", "dt_limit")
Arguments = dict[str, Any]


def stand_in(func: tirx.PrimFunc, case: Case[Any]) -> Workload:
    """Raises `ValueError` if `tir_kernels` has no such kernel."""
    if isinstance(case, GemvCase):
        kernel, arguments = _gemv(case)
    elif isinstance(case, GemmCase) and IDENTITY not in func.attrs:
        group = case.problem.q4_group
        kernel = "gemv_q4" if group else "gemm"
        arguments = dataclasses.asdict(case.problem) | {"group": group}
    else:
        kernel, _, text = str(func.attrs[IDENTITY]).partition(" ")
        arguments = json.loads(text)
    if kernel == "cache_attention":
        kernel = "attention" if arguments["role"] == "ragged" else "paged_attention"
        arguments |= {"causal": True, "packed": arguments["role"] != "decode", "lse": True}
    parameters = inspect.signature(getattr(tir_kernels, kernel)).parameters
    pairs = [
        f"{name}={value}"
        for name, value in (dict.fromkeys(parameters) | arguments | _sizes(case, arguments)).items()
        if name in parameters and name not in _NO_COST and value != parameters[name].default
        if value is not None or name in arguments
    ]
    return parse_workload(f"{kernel}:{','.join(pairs)}")


def _gemv(case: GemvCase) -> tuple[str, Arguments]:
    problem, arguments = case.problem, dataclasses.asdict(case.problem)
    if problem.gathered:
        arguments |= {"experts": max(_EXPERTS, problem.batch), "top_k": problem.batch}
    if problem.quantised:
        arguments["group"] = int(problem.weights.removeprefix("q4g"))
    return "moe_" * problem.gathered + "gemv" + "_q4" * problem.quantised, arguments


def _sizes(case: Case[Any], arguments: Arguments) -> Arguments:
    """Those that the rule ranked its candidates for."""
    if isinstance(case, AttentionCase):
        batch, q_len, kv_len = case.sizes
        odd = case.problem.bias == "elements" and case.kv_len is None
        sizes = {"batch": batch, "q_len": q_len, "kv_len": kv_len + odd}
    elif isinstance(case, GemmCase):
        return {"m": case.m, "batch": case.problem.batch or _BATCH}
    else:
        sizes = {"batch": _BATCH, "seq": _SEQ}
    return {name: arguments.get(name) or size for name, size in sizes.items()}
