"""`moe_route`: a warp holds one token's scores, and takes the best one at a time."""

from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.case import Case
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles import launch
from tirsched.schedules.tiles.fragment import fold
from tirsched.schedules.tiles.shuffles import across_lanes, from_lane, over_warp
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._moe.routing import LEAST_TOTAL, TAKEN, key_of, ranks_by_two, score_of
from tirsched.tir_kernels._options import Arguments


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "moe_route"
    experts: int = logged("experts")
    top_k: int = logged("top_k")


@dataclass(frozen=True)
class Warps:
    kind: ClassVar[str] = "warps"
    warps: int = logged("warps")


@dataclass(frozen=True)
class RoutingCase(Case[Warps]):
    arguments: Arguments
    tensors: dict[str, Buffer]
    problem: Problem
    gpu: Gpu
    family = "Mixture"
    config_types = (Warps,)

    def candidates(self) -> list[Warps]:
        return [Warps(4)]

    def fits(self, config: Warps) -> bool:
        return 1 <= config.warps <= 8

    def explain(self, config: Warps) -> dict[str, str]:
        threads = str(config.warps * WARP)
        return {"form": "a warp for each token", "threads": threads, "shared memory": "0 bytes"}

    def emit(self, config: Warps) -> None:
        tokens = self.tensors["logits"].shape[0]
        ctas = ex.simplify(ceil_div(tokens, config.warps))
        with launch.kernel(self.gpu, ctas, config.warps * WARP, 0) as cta:
            cta.await_previous_kernel(self.tensors.values())
            token = code.kept(cta.index * config.warps + cta.uniform_warp())
            with code.when(token < ex.i32(tokens)):
                _Token(self.arguments, self.tensors, token, cta.lane).route()


class _Token:
    def __init__(
        self, arguments: Arguments, tensors: dict[str, Buffer], token: Expr, lane: Expr
    ) -> None:
        self.arguments, self.tensors, self.token, self.lane = arguments, tensors, token, lane
        self.count, self.softmax = arguments["experts"], arguments["score"] == "softmax"
        self.experts = [lane + first for first in range(0, self.count, WARP)]
        self.exist = [ex.simplify(expert < self.count) for expert in self.experts]

    def route(self) -> None:
        arguments, lane, top_k = self.arguments, self.lane, self.arguments["top_k"]
        values = logits = [self._logit(expert) for expert in self.experts]
        if arguments["bias"] or not arguments["renormalize"]:
            largest, total = self._normalisers(logits, self.exist)
        if arguments["bias"]:
            biases = (at(self.tensors["bias"], tirx.min(e, self.count - 1)) for e in self.experts)
            scores = (self._score(one, largest, total if self.softmax else 1.0) for one in logits)
            values = [code.kept(score + bias) for score, bias in zip(scores, biases, strict=True)]
        keys = _only([key_of(value) for value in values], self.exist)
        if arguments["groups"] > arguments["top_groups"]:
            keys = _only(keys, self._in_best_groups(keys))
        chosen = code.variable("chosen", 0)
        with code.loop(top_k, "slot") as slot:
            code.assign(chosen, tirx.Select(lane == slot, self._take(keys)[1], chosen))
        logit = self._logit(chosen)
        if arguments["renormalize"]:
            largest, total = self._normalisers([logit], [lane < top_k])
        gate = self._score(
            logit, largest, total if self.softmax or arguments["renormalize"] else 1.0
        )
        with code.when(lane < top_k):
            code.assign(at(self.tensors["out"], self.token, lane), chosen)
            scaled = gate * float(arguments["scale"] or 1)
            code.assign(at(self.tensors["gates"], self.token, lane), scaled)

    def _logit(self, expert: Expr) -> Expr:
        return code.kept(
            f32(at(self.tensors["logits"], self.token, tirx.min(expert, self.count - 1)))
        )

    def _score(self, logit: Expr, largest: Expr, total: Expr | float) -> Expr:
        return code.kept(accurate(score_of(self.arguments, logit, largest) / total))

    def _normalisers(self, logits: list[Expr], counted: list[Expr]) -> tuple[Expr, Expr]:
        """The largest of some logits, and the sum of their scores."""
        keys = _only([key_of(logit) for logit in logits], counted)
        largest = _value_of(over_warp("max", fold(keys, tirx.max)))
        scores = [
            tirx.Select(counts, self._score(logit, largest, 1.0), f32(0))
            for logit, counts in zip(logits, counted, strict=True)
        ]
        return largest, across_lanes(fold(scores, tirx.Add), WARP) + LEAST_TOTAL * (
            not self.softmax
        )

    def _take(self, keys: list[Expr]) -> tuple[Expr, Expr]:
        """The best key, which is struck out, and its expert."""
        best, pairs = (
            over_warp("max", fold(keys, tirx.max)),
            [*zip(keys, self.experts, strict=True)],
        )
        holders = [tirx.Select(key == best, expert, self.count) for key, expert in pairs]
        taken = over_warp("min", fold(holders, tirx.min))
        for key, expert in pairs:
            code.assign(key, tirx.Select(expert == taken, TAKEN, key))
        return best, taken

    def _in_best_groups(self, keys: list[Expr]) -> list[Expr]:
        """Lane `g` ranks group `g`."""
        groups, lane, rank = self.arguments["groups"], self.lane, code.variable("rank", TAKEN)
        own_groups = [expert // (self.count // groups) for expert in self.experts]
        with code.loop(groups, "group") as group:
            members = _only(keys, [own == group for own in own_groups])
            best = self._take(members)[0]
            if ranks_by_two(self.arguments):
                best = key_of(code.kept(_value_of(best) + _value_of(self._take(members)[0])))
            code.assign(rank, tirx.Select(lane == group, best, rank))
        ahead = code.variable("ahead", 0)
        with code.loop(groups, "group") as group:
            other = from_lane(rank, group)
            wins = tirx.any(other > rank, tirx.all(other == rank, group < lane))
            code.assign(ahead, ahead + ex.i32(wins))
        return [from_lane(ahead, own % WARP) < self.arguments["top_groups"] for own in own_groups]


def _only(keys: list[Expr], kept: list[Expr]) -> list[Expr]:
    pairs = zip(keys, kept, strict=True)
    return [code.variable("key", tirx.Select(stays, key, TAKEN)) for key, stays in pairs]


def _value_of(key: Expr) -> Expr:
    magnitude = tirx.reinterpret("float32", code.kept(tirx.max(key, -key)))
    return code.kept(tirx.Select(key < 0, -magnitude, magnitude))
