"""Dlight rules that make the kernels, and users' own functions like them, fast."""

from tvm.s_tir import dlight

from tirsched.schedules._attention.workspace import workspace_size
from tirsched.schedules._families import rules_with as _rules_with
from tirsched.schedules._space import lower, space

__all__ = ["lower", "rules", "space", "workspace_size"]


def rules() -> list[dlight.ScheduleRule]:
    """The rules with their default configurations, to go first in `ApplyDefaultSchedule`."""
    return list(_rules_with())
