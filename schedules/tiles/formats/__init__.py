"""Operand formats: how a product's values are stored, and how they reach the tensor cores."""

from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Format
from tirsched.schedules.tiles.formats.fp8 import Fp8
from tirsched.schedules.tiles.formats.int4 import Int4
from tirsched.schedules.tiles.formats.mxfp4 import Mxfp4
from tirsched.schedules.tiles.formats.q4 import Q4
from tirsched.schedules.tiles.formats.scaled_fp8 import ScaledFp8
from tirsched.schedules.tiles.formats.streamed import Q3, Awq, TurnedQ4

# In the order in which they are tried.
FORMATS: tuple[type[Format], ...] = (Q4, Int4, Fp8, Mxfp4, ScaledFp8, TurnedQ4, Q3, Awq, Dense)
