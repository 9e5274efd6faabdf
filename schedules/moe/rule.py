"""The rule for a mixture of experts, and for its routing."""

from dataclasses import dataclass

from tvm import tirx

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch, Case, StandIn
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import verified_label
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.moe import ampere, direct, hopper, model, routing, scheduler, sorting
from tirsched.schedules.moe.description import Grouped, Layer
from tirsched.schedules.moe.problem import Config, Direct, Problem, Tiles
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._moe.experts import MOE
from tirsched.tir_kernels._moe.routing import MOE_ROUTE
from tirsched.tir_kernels._options import MAX_SIZE
from tirsched.tir_kernels._spec import KERNELS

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
        few = ex.all_of(count <= MAX_SIZE for count in (layer.pairs, *counts))
        roomy = layer["workspace"].shape[0] >= layer.offsets["end"]
        return [
            host_check(ex.simplify(few), f"tokens is too large: it makes over {MAX_SIZE} CTAs"),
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


def _by_tokens(tokens: tirx.Expr, experts: int, top_k: int) -> list[tuple[tirx.Expr, int]]:
    """The branches' conditions, and the tokens that each is made for."""
    if count := ex.static(tokens):
        return [(ex.all_of([]), power_of_two(count))]
    bounds = sorted({power_of_two(max(int(rows * experts / top_k), 1)) for rows in _ROWS})
    return [(ex.all_of([tokens > 0, b == bounds[-1] or tokens <= b]), b) for b in bounds]


class Mixture(TemplateRule):
    """`moe` and `moe_route` of `tir_kernels`."""

    only_rule_for = "moe", "moe_route"

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        if (label := verified_label(func, MOE, MOE_ROUTE)) is None:
            raise Declined
        given, tensors = (
            label.arguments,
            KERNELS[label.kernel].declared(label.arguments, func.params).tensors,
        )
        experts, top_k = given["experts"], given["top_k"]
        if label.kernel == "moe_route":
            case = routing.RoutingCase(given, tensors, routing.Problem(experts, top_k), gpu)
            return [Branch(ex.simplify(tensors["logits"].shape[0] > 0), case)]
        layer = Layer(given, tensors)
        rest = experts, top_k, layer.down.n, layer.up.n, layer.up.dtype, layer.up.format
        return [
            Branch(condition, LayerCase(Problem(tokens, *rest), gpu, layer))
            for condition, tokens in _by_tokens(layer.tokens, experts, top_k)
        ]
