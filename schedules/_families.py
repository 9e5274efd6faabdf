"""The rules, in the order in which they are tried."""

from tirsched.schedules._attention.rule import Flash
from tirsched.schedules._gemm.rule import GEMM
from tirsched.schedules._gemv.rule import GEMV
from tirsched.schedules._rowwise.rule import RowWise
from tirsched.schedules._rule import Lookup, Rule, no_logs
from tirsched.schedules._ssd.rule import Mamba2


def rules_with(lookup: Lookup = no_logs) -> list[Rule]:
    return [Flash(lookup), Mamba2(lookup), GEMM(lookup), GEMV(lookup), RowWise()]
