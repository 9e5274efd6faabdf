"""Few tokens: each pair of a token and an expert is a GEMV, and nothing is sorted.

A CTA takes 16 rows of weights, whose sum its warps share. In the second product it does so for all
of a token's experts, so the layer takes two launches.
"""

import functools
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.moe.description import Layer, Matrix, Weights
from tirsched.schedules.moe.problem import Direct
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.schedules.tiles.fragment import BAND
from tirsched.schedules.tiles.mma import mma
from tirsched.tir_kernels._indexing import at
from tirsched.tir_kernels._integers import ceil_div

LANES_PER_ROW = 4


def registers(config: Direct) -> int:
    return 48 + 10 * config.unroll


def ctas(layer: Layer) -> list[Expr]:
    counts = layer.pairs * (layer.up.n // 8), layer.tokens * ceil_div(layer.down.n, BAND)
    return [ex.simplify(count) for count in counts]


def emit(layer: Layer, config: Direct, gpu: Gpu) -> None:
    for count, warps, body in zip(
        ctas(layer), (config.warps, config.split * layer.top_k), (_up, _down), strict=True
    ):
        resident = max(gpu.ctas_per_sm(warps * WARP, registers(config), 0), 1)
        with launch.kernel(gpu, count, warps * WARP, 4 * warps * BAND, resident) as cta:
            body(layer, config, cta)


def _up(layer: Layer, config: Direct, cta: launch.Cta) -> None:
    weights, (pair, block) = layer.up, code.divide(cta.index, layer.up.n // 8)
    token, slot = code.divide(pair, layer.top_k)
    cta.await_previous_kernel(layer.tensors.values())
    expert = code.kept(at(layer["ids"], token, slot))
    with code.when(layer.is_expert(expert)):
        rows = [weights.row(block * 8 + cta.lane // LANES_PER_ROW, part) for part in (0, 1)]
        part = _Part(weights, expert, rows, cta.warp, config.warps, config.unroll, cta.lane)
        partial = _shared(cta, part.sums(part.load(0), layer.x, token))
        with code.when(cta.thread < 4):
            sums = [_totals(cta, partial, 8 * half + 2 * cta.thread) for half in (0, 1)]
            values = (weights.activated([*both]) for both in zip(*sums, strict=True))
            place = layer.activated(pair, block * 8 + 2 * cta.thread)
            memory.store_global(place, [halves.pack(weights.dtype, *values)])


def _down(layer: Layer, config: Direct, cta: launch.Cta) -> None:
    """It starts once the first product has waited, so all but that one's result is final."""
    weights, (token, block) = layer.down, code.divide(cta.index, ceil_div(layer.down.n, BAND))
    slot, share = code.divide(cta.warp, config.split)
    expert, gate = (code.kept(at(layer[name], token, slot)) for name in ("ids", "gates"))
    known = code.kept(layer.is_expert(expert))
    rows = [weights.row(block * BAND + cta.lane // LANES_PER_ROW + down, 0) for down in (0, 8)]
    part = _Part(weights, expert, rows, share, config.split, config.unroll, cta.lane)
    first = part.load(0, known)
    cta.await_previous_kernel(layer.tensors.values())
    gated = code.registers("gated", 2, "float32", 0.0)
    with code.when(known):
        sums = part.sums(first, layer.activated, token * layer.top_k + slot)
        for register, value in zip(gated, sums, strict=True):
            code.assign(register, gate * value)
    partial, column = _shared(cta, gated), block * BAND + 2 * cta.thread
    with code.when(tirx.all(cta.thread < BAND // 2, column < weights.n)):
        pair = halves.pack(weights.dtype, *_totals(cta, partial, 2 * cta.thread))
        memory.store_global(at(layer["out"], token, column), [pair])


@dataclass
class _Part:
    """A warp's share of the sums of 16 rows, of which a lane loads two."""

    weights: Weights
    expert: Expr
    rows: list[Expr]
    share: Expr
    shares: int
    most_loads: int
    lane: Expr

    def __post_init__(self) -> None:
        self.rows = [code.kept(row) for row in self.rows]
        self.each = LANES_PER_ROW * self.weights.format.piece
        loads = ceil_div(self.weights.k, self.shares * self.each)
        self.steps = ceil_div(loads, self.most_loads)
        self.loads = ceil_div(loads, self.steps)

    def _depths(self, step: Value) -> list[tuple[Expr, Expr | bool]]:
        """Of this lane's pieces, and whether each exists."""
        k, own = self.weights.k, self.lane % LANES_PER_ROW * self.weights.format.piece
        first = code.kept((step * self.shares + self.share) * (self.loads * self.each) + own)
        whole = k == self.steps * self.shares * self.loads * self.each
        depths = (first + load * self.each for load in range(self.loads))
        return [(depth, whole or depth < k) for depth in depths]

    def load(self, step: Value, wanted: Expr | bool = True) -> list[list[Piece]]:
        weights, expert = self.weights, self.expert

        def place(row: Expr, depth: Expr, *_: int) -> list[Expr]:
            scales = [weights.scale(expert, row, depth)] if weights.format.packed else []
            return [weights.item(expert, row, weights.items(depth)), *scales]

        pieces = [[Piece.zeros() for _ in self.rows] for _ in range(self.loads)]
        for (depth, exists), lines in zip(self._depths(step), pieces, strict=True):
            with code.when(ex.all_of([wanted, exists])):
                for piece, row in zip(lines, self.rows, strict=True):
                    weights.format.load_pieces([piece], functools.partial(place, row, depth))
        return pieces

    def sums(self, first: list[list[Piece]], x: Matrix, row: Expr) -> list[Expr]:
        """Of this lane's two rows, given the first step's weights."""
        own, dtype = self.weights.format, self.weights.dtype
        sums = code.registers("sums", 4, "float32", 0.0)

        def eight(depth: Expr, exists: Expr | bool, index: int) -> list[Expr]:
            words = code.registers("x", 4, fill=0)
            with code.when(exists):
                memory.load_global(words, x(row, depth + 8 * index))
            return words

        def multiply(step: Value, pieces: list[list[Piece]]) -> None:
            for place, lines in zip(self._depths(step), pieces, strict=True):
                loaded = functools.cache(functools.partial(eight, *place))
                for index in range(own.piece // 8):
                    right = own.activation_pairs(loaded, index)
                    upper, lower = (own.vector_pairs(dtype, piece, index) for piece in lines)
                    for pair in (0, 2):
                        left = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
                        mma(dtype, sums, left, right[pair : pair + 2])

        biases = [
            code.kept(tirx.Select(self.share < 1, self.weights.bias_of(self.expert, one), 0.0))
            for one in self.rows
        ]
        multiply(0, first)
        if self.steps > 1:
            with code.loop(self.steps - 1, "step", unroll=False) as step:
                multiply(step + 1, self.load(step + 1))
        return [total + bias for total, bias in zip(sums[::2], biases, strict=True)]


def _shared(cta: launch.Cta, sums: list[Expr]) -> Expr:
    """Where every warp's sums now lie."""
    partial = cta.shared(4 * cta.threads // WARP * BAND)
    with code.when(cta.lane % LANES_PER_ROW < 1):
        for half, value in enumerate(sums):
            row = cta.warp * BAND + cta.lane // LANES_PER_ROW + 8 * half
            memory.store_shared(partial + 4 * row, [code.kept(value)])
    cta.sync()
    return partial


def _totals(cta: launch.Cta, partial: Expr, row: Expr) -> list[Expr]:
    """Of `row` and the next, over the warps in a fixed order."""
    warps = range(cta.threads // WARP)
    parts = [memory.load_shared(partial + 4 * (warp * BAND + row), 2, "float32") for warp in warps]
    return [code.kept(sum(terms[1:], terms[0])) for terms in zip(*parts, strict=True)]
