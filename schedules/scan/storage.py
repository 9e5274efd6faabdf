"""The fused scan's shared memory: a ring of chunks with their factors, and their scores."""

from tvm import ir
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.problem import Fused, Problem
from tirsched.schedules.tiles import launch, pipeline
from tirsched.schedules.tiles.pair_table import PairTable
from tirsched.schedules.tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._scan.meaning import Scan

COLUMNS = 64  # of a head, in one CTA
SCORE_STAGES = 2
_PAIR_BYTES = 32  # of two tokens in both tables of factors, whose entries alternate


def _widths(problem: Problem) -> dict[str, int]:
    return {"x": COLUMNS, "B": problem.state, "C": problem.state} | (
        {"z": COLUMNS} if problem.z else {}
    )


def shared_bytes(problem: Problem, config: Fused) -> int:
    stage = (
        tile_bytes(config.tokens, sum(_widths(problem).values())) + config.tokens // 2 * _PAIR_BYTES
    )
    barriers = config.tma * pipeline.barrier_bytes(config.stages + SCORE_STAGES)
    return (
        config.stages * stage + SCORE_STAGES * tile_bytes(config.tokens, config.tokens) + barriers
    )


def ctas(scan: Scan) -> Expr:
    return ex.simplify(scan.batch * (scan.heads * ceil_div(scan.dim, COLUMNS)))


class SharedStorage:
    """What every role knows: the CTA's sequence and head, and where each thing lies."""

    def __init__(self, scan: Scan, problem: Problem, config: Fused, cta: launch.Cta) -> None:
        self.scan, self.config, self.cta, tokens = scan, config, cta, config.tokens
        rest, piece = code.divide(cta.index, ceil_div(scan.dim, COLUMNS))
        b, self.head = code.divide(rest, scan.heads)
        self.column, self.sequence = piece * COLUMNS, scan.sequence(b, code.kept)
        self.chunks = code.kept(ceil_div(self.sequence.length, tokens))

        def tiles(count: int, width: int) -> SharedTile:
            alignment = min(ALIGNMENT, tile_bytes(tokens, width))
            return SharedTile.at(
                cta.shared(count * tile_bytes(tokens, width), alignment), tokens, width
            )

        self.first = {name: tiles(config.stages, width) for name, width in _widths(problem).items()}
        self._scores = tiles(SCORE_STAGES, tokens)
        self._factors = cta.shared(config.stages * tokens // 2 * _PAIR_BYTES)

    def tile(self, name: str, slot: Value) -> SharedTile:
        return self.first[name].moved(slot * self.first[name].size)

    def scores(self, chunk: Value) -> SharedTile:
        return self._scores.moved(chunk % SCORE_STAGES * self._scores.size)

    def sums_and_steps(self, slot: Expr) -> PairTable:
        """Each token's running sum of `dt * A`, and its `dt`."""
        first = self._factors + slot * (self.config.tokens // 2 * _PAIR_BYTES)
        return PairTable(first, _PAIR_BYTES)

    def decays_and_weights(self, slot: Expr) -> PairTable:
        """Each token's decay since the chunk's start, and its weight in the chunk's last state."""
        return PairTable(self.sums_and_steps(slot).base + _PAIR_BYTES // 2, _PAIR_BYTES)

    def element(self, name: str, token: Value, column: Value) -> ir.TensorLoad:
        """In global memory, among the columns that this CTA takes."""
        if name in ("B", "C"):
            unit = self.scan.group_of(self.head)
            return self.scan.of_token(name, self.sequence, token, unit, column)
        return self.scan.of_token(name, self.sequence, token, self.head, self.column + column)
