"""The fused scan's shared memory: a ring of chunks with their factors, and two mixtures."""

from tvm import ir
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._ssd.problem import Fused, Problem
from tirsched.schedules._tiles import code, launch, ring
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.tir_kernels._ssd_meaning import Scan

COLUMNS = 64  # of a head, in one CTA
MIXTURES = 2
# Two tokens' factors: their running sums and steps, then their decays and weights in the state.
_PAIR_BYTES, FOR_CARRIER = 32, 16


def _widths(problem: Problem) -> dict[str, int]:
    return {"x": COLUMNS, "B": problem.state, "C": problem.state} | (
        {"z": COLUMNS} if problem.z else {}
    )


def shared_bytes(problem: Problem, config: Fused) -> int:
    stage = (
        tile_bytes(config.tokens, sum(_widths(problem).values())) + config.tokens // 2 * _PAIR_BYTES
    )
    barriers = config.own_loaders * ring.barrier_bytes(config.stages + MIXTURES)
    return config.stages * stage + MIXTURES * tile_bytes(config.tokens, config.tokens) + barriers


def ctas(scan: Scan) -> Expr:
    return ex.simplify(scan.batch * (scan.heads * ceil_div(scan.dim, COLUMNS)))


class Shared:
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
        self._mixtures = tiles(MIXTURES, tokens)
        self._factors = cta.shared(config.stages * tokens // 2 * _PAIR_BYTES)

    def tile(self, name: str, slot: Value) -> SharedTile:
        return self.first[name].moved(slot * self.first[name].size)

    def mixture(self, chunk: Value) -> SharedTile:
        return self._mixtures.moved(chunk % MIXTURES * self._mixtures.size)

    def factors(self, slot: Expr, pair: Value) -> Expr:
        return self._factors + (slot * (self.config.tokens // 2) + pair) * _PAIR_BYTES

    def element(self, name: str, token: Value, column: Value) -> ir.TensorLoad:
        """In global memory, among the columns that this CTA takes."""
        if name in ("B", "C"):
            unit = self.scan.group_of(self.head)
            return self.scan.of_token(name, self.sequence, token, unit, column)
        return self.scan.of_token(name, self.sequence, token, self.head, self.column + column)
