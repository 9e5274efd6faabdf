"""Operand formats: how a product's values are stored, and how they reach the tensor cores."""

from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Format
from tirsched.schedules.tiles.formats.fp8 import Fp8
from tirsched.schedules.tiles.formats.int4 import Int4
from tirsched.schedules.tiles.formats.q4 import Q4

FORMATS: tuple[type[Format], ...] = (Q4, Int4, Fp8, Dense)  # in the order in which they are tried
