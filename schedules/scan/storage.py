"""The fused scan's shared memory: a ring of chunks with their factors, and their scores."""

from tvm import ir
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.problem import Carrying, Delta, Problem
from tirsched.schedules.scan.segments import Segments
from tirsched.schedules.tiles import launch, pipeline
from tirsched.schedules.tiles.pair_table import PairTable
from tirsched.schedules.tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.tir_kernels._integers import ceil_div

SCORE_STAGES = 2
_PAIR_BYTES = 32  # of two tokens in both tables of factors, whose entries alternate


def _widths(problem: Problem, config: Carrying) -> dict[str, int]:
    gate = {"z": config.columns} if problem.z else {}
    return {"x": config.columns, "B": problem.state, "C": problem.state} | gate


def inverse_terms(dtype: str) -> int:
    """With repeated keys, the rounding of the delta rule's inverse adds up over a chunk. bfloat16
    has too few bits for that, so a second term holds what the first one lost."""
    return 2 if dtype == "bfloat16" else 1


def _squares(problem: Problem, config: Carrying) -> int:
    """The delta rule also hands on an inverse, and works on two more such tiles."""
    more = SCORE_STAGES * inverse_terms(problem.dtype) + 2
    return SCORE_STAGES + more * isinstance(config, Delta)


def shared_bytes(problem: Problem, config: Carrying) -> int:
    tokens, width = config.tokens, sum(_widths(problem, config).values())
    stage = tile_bytes(tokens, width) + tokens // 2 * _PAIR_BYTES
    barriers = config.tma * pipeline.barrier_bytes(config.stages + SCORE_STAGES)
    return config.stages * stage + _squares(problem, config) * tile_bytes(tokens, tokens) + barriers


class SharedStorage:
    """What every role knows: the CTA's segment and head, and where each thing lies."""

    def __init__(self, segments: Segments, problem: Problem, cta: launch.Cta) -> None:
        self.segments, self.scan, self.config, self.cta = (
            segments,
            segments.scan,
            segments.config,
            cta,
        )
        scan, config, tokens = self.scan, self.config, self.config.tokens
        rest, piece = code.divide(cta.index, segments.pieces)
        self.item, segment = code.divide(rest, segments.at_once)  # a sequence and a head
        b, self.head = code.divide(self.item, scan.heads)
        self.column, self.segment = piece * config.columns, segment + segments.turn
        self.sequence = segments.part(scan.sequence(b, code.kept), self.segment)
        self.chunks = code.kept(ceil_div(self.sequence.length, tokens))

        def tiles(count: int, width: int) -> SharedTile:
            alignment = min(ALIGNMENT, tile_bytes(tokens, width))
            return SharedTile.at(
                cta.shared(count * tile_bytes(tokens, width), alignment), tokens, width
            )

        widths = _widths(problem, config).items()
        self.first = {name: tiles(config.stages, width) for name, width in widths}
        self._scores = tiles(_squares(problem, config), tokens)
        self._factors = cta.shared(config.stages * tokens // 2 * _PAIR_BYTES)

    def tile(self, name: str, slot: Value) -> SharedTile:
        return self.first[name].moved(slot * self.first[name].size)

    def scores(self, chunk: Value) -> SharedTile:
        return self.square(chunk % SCORE_STAGES)

    def square(self, number: Value) -> SharedTile:
        return self._scores.moved(number * self._scores.size)

    def sums_and_steps(self, slot: Expr) -> PairTable:
        """Each token's running sum of `dt * A` or `g`, and its `dt`."""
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
