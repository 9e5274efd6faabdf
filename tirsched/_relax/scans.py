"""MLC-LLM's gated delta rule arrives with its threads, and so no rule would get to see it."""

import tvm
from tvm import tirx

from tirsched._relax.calls import LEFT
from tirsched._relax.passes import rewrite_kernels
from tirsched.schedules.analysis.recurrence import match_recurrence
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.rule import CHOSEN
from tirsched.schedules.core.targets import gpu_for


def reopen_scans(target: tvm.target.Target) -> tvm.transform.Pass:
    def reopened(func: tirx.PrimFunc) -> tirx.PrimFunc:
        if CHOSEN in func.attrs or not func.attrs.get("tirx.is_scheduled") or not gpu_for(target):
            return func
        try:
            match_recurrence(func)
        except Declined as reason:
            return func.with_attr(LEFT, str(reason)) if str(reason) else func
        return func.without_attr("tirx.is_scheduled")

    return rewrite_kernels(reopened, "tirsched.reopen_scans")
