"""The rules, in the order in which they are tried."""

from tirsched.schedules.attention.rule import Flash
from tirsched.schedules.contraction.rule import Contraction, Tf32Contraction
from tirsched.schedules.core.choice import Lookup, no_logs
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.moe.rule import Mixture
from tirsched.schedules.products.rule import Products
from tirsched.schedules.rowwise.rule import RowWise
from tirsched.schedules.scan.rule import Scans

RULES: list[type[TemplateRule]] = [Flash, Scans, Mixture, Products, RowWise]


def rules_with(lookup: Lookup = no_logs) -> list[TemplateRule]:
    return [rule(lookup) for rule in RULES]


def tf32_rules(tf32: bool) -> list[Contraction]:
    """Those that come first."""
    if not isinstance(tf32, bool):
        raise ValueError(f"tf32 must be True or False, got {tf32!r}")
    return [Tf32Contraction()] * tf32


def all_rules(lookup: Lookup = no_logs, tf32: bool = False) -> list[TemplateRule | Contraction]:
    return [*tf32_rules(tf32), *rules_with(lookup), Contraction()]
