"""The tiles that a contraction can have, the quickest by a small time model first."""

import itertools
from dataclasses import dataclass

from tirsched.schedules.analysis.contraction.match import Contraction, Group, Operand
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import CHIP, CONTRACTION
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles.intrinsics.product import PANEL_BYTES, TensorCoreTile
from tirsched.tir_kernels._integers import ceil_div

STAGING_PAD = 8  # words after each row of sums in shared memory, against bank conflicts
_MOST_PACKED_BYTES = 128 << 20  # what the driver's pool keeps between calls
_TYPICAL = 2048  # stands for a symbolic size


@dataclass(frozen=True)
class Tiling:
    """A CTA has `down` by `across` teams, each a warp or a warpgroup with one `tile`."""

    tile: TensorCoreTile
    down: int
    across: int
    stages: int  # of the operands that are copied asynchronously
    operands: tuple[Operand, ...]

    @property
    def rows(self) -> int:
        return self.down * self.tile.rows

    @property
    def columns(self) -> int:
        return self.across * self.tile.columns

    @property
    def threads(self) -> int:
        return self.down * self.across * self.tile.threads


def sizes_of(contraction: Contraction) -> list[int]:
    groups = contraction.batch, contraction.rows, contraction.columns, contraction.depth
    return [ex.static(group.size) or _TYPICAL for group in groups]


def operands_of(contraction: Contraction, tiling: Tiling) -> list[tuple[Operand, int]]:
    """With their lengths in a CTA. A copy needs whole tiles, and a pipeline to wait for it."""
    found = []
    groups, lengths = (contraction.rows, contraction.columns), (tiling.rows, tiling.columns)
    for operand, group, length in zip(tiling.operands, groups, lengths, strict=True):
        rests = group.size % length, contraction.depth.size % tiling.tile.depth
        ragged = any(ex.static(ex.simplify(rest)) != 0 for rest in rests)
        ragged |= ex.static(contraction.depth.size) == tiling.tile.depth
        ragged &= not operand.packed
        found.append(
            (
                operand._replace(read="vector") if ragged and operand.read == "copy" else operand,
                length,
            )
        )
    return found


def shared_bytes(contraction: Contraction, tiling: Tiling) -> int:
    """The sums, on their way out, take the place of the operands."""
    rows = sum(
        n * (tiling.stages if one.read == "copy" else 1)
        for one, n in operands_of(contraction, tiling)
    )
    return max(rows * PANEL_BYTES, tiling.rows * (tiling.columns + STAGING_PAD) * 4)


def registers(contraction: Contraction, tiling: Tiling) -> int:
    words = tiling.rows * tiling.columns
    for operand, length in operands_of(contraction, tiling):
        words += (
            length
            * PANEL_BYTES
            // 4
            * {"copy": 0, "vector": 1, "gather": CONTRACTION.gather_words}[operand.read]
        )
    return words // tiling.threads + CONTRACTION.spare_registers[tiling.tile.instruction == "mma"]


def _resident(contraction: Contraction, tiling: Tiling, gpu: Gpu) -> int:
    return gpu.ctas_per_sm(
        tiling.threads, registers(contraction, tiling), shared_bytes(contraction, tiling)
    )


def estimate_us(contraction: Contraction, tiling: Tiling, gpu: Gpu) -> float:
    batch, rows, columns, depth = sizes_of(contraction)
    in_turn = ceil_div(
        batch * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns), gpu.sms
    )
    at_once = min(_resident(contraction, tiling, gpu), in_turn)
    products = tiling.rows * tiling.columns * PANEL_BYTES / gpu.flops_per_cycle
    moved = (tiling.rows + tiling.columns) * PANEL_BYTES / CHIP.l2_bytes_per_cycle
    loading = sum(
        CONTRACTION.row_cycles[one.read] * n for one, n in operands_of(contraction, tiling)
    )
    # A CTA multiplies and loads by turns, so only another CTA can fill its pauses.
    own = (
        products
        + loading
        + CONTRACTION.step_cycles
        + CONTRACTION.two_stage_cycles * (tiling.stages < 3)
    )
    step = max(own / at_once, products, moved, loading)
    finish = tiling.rows * tiling.columns / CONTRACTION.stored_per_cycle + CONTRACTION.cta_cycles
    cycles = in_turn * (ceil_div(depth, tiling.tile.depth) * step + finish / at_once)
    packing_us = sum(
        CONTRACTION.packing_us + batch * length * depth / CONTRACTION.packed_per_us
        for operand, length in zip(tiling.operands, (rows, columns), strict=True)
        if operand.packed
    )
    return cycles / CHIP.cycles_per_us + packing_us


def _readings(contraction: Contraction, operand: Operand, own: Group) -> list[Operand]:
    """As it lies, or packed. Every tile across would otherwise work out the same elements again."""
    item, depth = ex.item_bytes(contraction.dtype), contraction.depth.size
    size = ex.static(contraction.batch.size * own.size * depth * item)
    fits = size and size <= _MOST_PACKED_BYTES and int(depth) * item > PANEL_BYTES
    if operand.read == "copy" or not fits:
        return [operand]
    return [operand, Operand("copy", operand.along_depth or item != 2, packed=True)]


def tilings(contraction: Contraction, gpu: Gpu) -> list[Tiling]:
    depth = PANEL_BYTES // ex.item_bytes(contraction.dtype)
    readings = itertools.product(
        _readings(contraction, contraction.a, contraction.rows),
        _readings(contraction, contraction.b, contraction.columns),
    )
    if gpu.hopper:
        shapes = [("wgmma", 64, n, down, 1) for n in (16, 32, 64, 128, 192, 256) for down in (1, 2)]
    else:
        teams = itertools.product((32, 64), (16, 32, 64), ((2, 1), (2, 2), (4, 1), (2, 4), (4, 2)))
        shapes = [("mma", m, n, *counts) for m, n, counts in teams]
    every = (
        Tiling(
            TensorCoreTile(
                kind,
                m,
                n,
                depth,
                contraction.dtype,
                a.transposed,
                b.transposed,
                contraction.b_first,
            ),
            down,
            across,
            stages,
            (a, b),
        )
        for a, b in readings
        for kind, m, n, down, across in shapes
        for stages in (3, 2)
    )
    legal = [tiling for tiling in every if _resident(contraction, tiling, gpu)]
    return sorted(legal, key=lambda tiling: estimate_us(contraction, tiling, gpu))
