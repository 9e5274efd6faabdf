"""Values that pass between the lanes of a warp."""

from collections.abc import Callable

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import dtype_of, i32, u32

ALL_LANES = u32(0xFFFFFFFF)


def exchange(value: Expr, distance: Value) -> Expr:
    """`value` of the lane whose number is this one's XOR `distance`."""
    return code.computed(
        "shfl_sync.bfly.b32", dtype_of(value), value, u32(distance), u32(31), ALL_LANES
    )


def from_lane(value: Expr, lane: Value) -> Expr:
    return code.computed("shfl_sync.idx.b32", dtype_of(value), value, u32(lane), u32(31), ALL_LANES)


def from_before(value: Expr, distance: int) -> Expr:
    """`value` of the lane `distance` lower; a lane with none keeps its own."""
    return code.computed(
        "shfl_sync.up.b32", dtype_of(value), value, u32(distance), u32(0), ALL_LANES
    )


def ballot(condition: Expr) -> Expr:
    """A bit for each lane."""
    vote = T.ptx.pred(i32(code.variable("vote", condition)))
    return code.computed("vote_sync.ballot.b32", "int32", vote, ALL_LANES)


def across_lanes(value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr] = tirx.Add) -> Expr:
    """Combines each aligned run of `lanes` lanes, a power of two. All of them get the result."""
    for power in range(lanes.bit_length() - 1):
        value = code.variable("across", combine(value, exchange(value, 1 << power)))
    return value


def running_sum(value: Expr, lane: Expr) -> tuple[Expr, Expr]:
    """The sums of `value` over the lanes before this one, and up to it."""
    upto, zero = code.variable("upto", value), tirx.const(0, dtype_of(value))
    for distance in (1, 2, 4, 8, 16):
        code.assign(upto, upto + tirx.Select(lane >= distance, from_before(upto, distance), zero))
    return tirx.Select(lane > 0, from_before(upto, 1), zero), upto


def over_warp(operation: str, value: Expr) -> Expr:
    """The "add", "min" or "max" of every lane's int32, in one instruction."""
    return code.computed(f"redux_sync.{operation}.s32", "int32", value, ALL_LANES)


def sums_before(values: list[Expr], lane: Expr) -> list[Expr]:
    """For lanes that each hold a run of neighbours: the sum before each, and after the last."""
    sums = [code.kept(running_sum(code.kept(sum(values[1:], values[0])), lane)[0])]
    for value in values:
        sums.append(code.kept(sums[-1] + value))
    return sums
