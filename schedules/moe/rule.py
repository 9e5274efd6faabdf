"""The rule for a mixture of experts, and for its routing."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Buffer

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch, Case, StandIn
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import verified_label
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.moe import ampere, direct, hopper, model, routing, scheduler, sorting
from tirsched.schedules.moe.description import Grouped, Layer, expert_runs
from tirsched.schedules.moe.problem import Config, Direct, Problem, Tiles
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._moe.experts import MOE
from tirsched.tir_kernels._moe.routing import MOE_ROUTE
from tirsched.tir_kernels._moe.runs import EXPERT_RUNS
from tirsched.tir_kernels._moe.top_k import TOP_K, as_routing
from tirsched.tir_kernels._options import MAX_SIZE, Arguments

# With a symbolic count of tokens, a kernel for up to these rows of an average expert.
_ROWS = (0.25, 8, 32, 256)


@dataclass(frozen=True)
class _ExpertsCase(Case[Config]):
    problem: Problem
    gpu: Gpu
    family = "Mixture"
    config_types = (Direct, Tiles)

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def _emit_tiles(self, product: Grouped, config: Tiles) -> None:
        use = model.occupancy(self.problem, config, self.gpu)
        (hopper if config.tma else ampere).emit(
            product, config, self.gpu, use.shared, use.ctas_per_sm
        )

    def explain(self, config: Config) -> dict[str, str]:
        use = model.occupancy(self.problem, config, self.gpu).explain()
        if isinstance(config, Direct):
            return {"form": "a GEMV for each token and expert", **use}
        return {
            "form": "Hopper: TMA and wgmma" if config.tma else "Ampere: cp.async and mma.sync",
            "tile": f"{config.rows} rows of weights x {config.tokens} tokens x {config.depth}",
            "stages": str(config.stages),
            **use,
        }


@dataclass(frozen=True)
class LayerCase(_ExpertsCase):
    layer: Layer

    def launches(self, config: Config) -> int:
        return 2 if isinstance(config, Direct) else 4

    def checks(self, config: Config) -> list[tirx.Stmt]:
        layer, counts = self.layer, direct.ctas(self.layer)
        if isinstance(config, Tiles):
            counts = [
                sorting.sum_ctas(layer),
                *(scheduler.most_tiles(p, config) for p in layer.products),
            ]
        roomy = layer["workspace"].shape[0] >= layer.offsets["end"]
        return [
            _few_ctas("tokens", [layer.pairs, *counts]),
            host_check(roomy, "workspace must have the size that schedules.workspace_size gives"),
        ]

    def emit(self, config: Config) -> None:
        if isinstance(config, Direct):
            return direct.emit(self.layer, config, self.gpu)
        sorting.emit_sort(self.layer, self.gpu)
        for product in self.layer.products:
            self._emit_tiles(product, config)
        sorting.emit_sum(self.layer, self.gpu)

    def stand_in(self) -> StandIn:
        given = dict(self.layer.arguments)
        return "moe", given | {"tokens": given["tokens"] or self.problem.tokens}


@dataclass(frozen=True)
class RunsCase(_ExpertsCase):
    product: Grouped

    def checks(self, config: Config) -> list[tirx.Stmt]:
        assert isinstance(config, Tiles)
        return [_few_ctas("x", [self.product.rows, scheduler.most_tiles(self.product, config)])]

    def emit(self, config: Config) -> None:
        assert isinstance(config, Tiles)
        self._emit_tiles(self.product, config)


def _few_ctas(name: str, counts: list[tirx.Expr]) -> tirx.Stmt:
    few = ex.simplify(ex.all_of(count <= MAX_SIZE for count in counts))
    return host_check(few, f"{name} is too large: it makes over {MAX_SIZE} CTAs")


def _by_tokens(
    tokens: tirx.Expr, experts: int, top_k: int, sizes: Sequence[float] = _ROWS
) -> list[tuple[tirx.Expr, int]]:
    """The branches' conditions, and the tokens that each is made for."""
    if count := ex.static(tokens):
        return [(ex.all_of([]), power_of_two(count))]
    bounds = sorted({power_of_two(max(int(rows * experts / top_k), 1)) for rows in sizes})
    return [(ex.all_of([tokens > 0, b == bounds[-1] or tokens <= b]), b) for b in bounds]


def _routing(given: Arguments, tensors: dict[str, Buffer], gpu: Gpu) -> list[Branch]:
    problem = routing.Problem(given["experts"], given["top_k"])
    case = routing.RoutingCase(given, tensors, problem, gpu)
    return [Branch(ex.simplify(tensors["logits"].shape[0] > 0), case)]


def _top_k(given: Arguments, tensors: dict[str, Buffer], gpu: Gpu) -> list[Branch]:
    return _routing(as_routing(given), tensors, gpu)


def _layer(given: Arguments, tensors: dict[str, Buffer], gpu: Gpu) -> list[Branch]:
    layer, sizes = Layer(given, tensors), (given["experts"], given["top_k"])
    rest = *sizes, layer.down.n, layer.up.n, layer.up.dtype, layer.up.format
    return [
        Branch(condition, LayerCase(Problem(tokens, *rest), gpu, layer))
        for condition, tokens in _by_tokens(layer.tokens, *sizes)
    ]


def _runs(given: Arguments, tensors: dict[str, Buffer], gpu: Gpu) -> list[Branch]:
    product = expert_runs(given, tensors)
    rest = given["experts"], 1, given["n"], given["k"], given["dtype"], product.weights.format
    return [
        Branch(condition, RunsCase(Problem(rows, *rest, alone=True), gpu, product))
        for condition, rows in _by_tokens(product.rows, given["experts"], 1, _ROWS[1:])
    ]


_BRANCHES = {MOE: _layer, MOE_ROUTE: _routing, EXPERT_RUNS: _runs, TOP_K: _top_k}


class Mixture(TemplateRule):
    """`moe` and `moe_route` of `tir_kernels`, and what stands in for MLC-LLM's parts of those."""

    only_rule_for = tuple(spec.name for spec in _BRANCHES)

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        for spec, branches in _BRANCHES.items():
            if label := verified_label(func, spec):
                tensors = spec.declared(label.arguments, func.params).tensors
                return branches(label.arguments, tensors, gpu)
        raise Declined
