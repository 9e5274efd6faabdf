"""Dlight rules that make the kernels, and users' own functions like them, fast."""

from tvm.s_tir import dlight

from tirsched.schedules import intrinsics
from tirsched.schedules._families import all_rules as _all_rules
from tirsched.schedules._space import lower, space
from tirsched.schedules._traces import prepare, traced
from tirsched.schedules._workspace import with_fixed_workspace, workspace_size

__all__ = [
    "intrinsics",
    "lower",
    "prepare",
    "rules",
    "space",
    "traced",
    "with_fixed_workspace",
    "workspace_size",
]


def rules(*, tf32: bool = False) -> list[dlight.ScheduleRule]:
    """The rules with their default configurations, to go first in `ApplyDefaultSchedule`.

    `tf32` lets float32 products use tensor cores, which read 10 bits of each factor's fraction.
    """
    return list(_all_rules(tf32=tf32))
