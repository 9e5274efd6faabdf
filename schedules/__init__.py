"""Dlight rules that make the kernels, and users' own functions like them, fast."""

from tvm.s_tir import dlight

from tirsched.schedules._families import rules_with as _rules_with
from tirsched.schedules._space import lower, space
from tirsched.schedules._workspace import workspace_size

__all__ = ["lower", "rules", "space", "workspace_size"]


def rules() -> list[dlight.ScheduleRule]:
    """The rules with their default configurations, to go first in `ApplyDefaultSchedule`."""
    return list(_rules_with())
