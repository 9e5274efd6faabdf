"""The rules, in the order in which they are tried."""

from tirsched.schedules.attention.rule import Flash
from tirsched.schedules.core.choice import Lookup, no_logs
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.products.rule import Products
from tirsched.schedules.rowwise.rule import RowWise
from tirsched.schedules.scan.rule import Mamba2

RULES: list[type[TemplateRule]] = [Flash, Mamba2, Products, RowWise]


def rules_with(lookup: Lookup = no_logs) -> list[TemplateRule]:
    return [rule(lookup) for rule in RULES]
