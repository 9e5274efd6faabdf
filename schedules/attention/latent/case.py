"""One kernel of latent attention."""

from dataclasses import dataclass
from typing import Any

from tvm.tirx import Expr

from tirsched.schedules.attention.case import AttentionCase
from tirsched.schedules.attention.latent import ampere, hopper, model
from tirsched.schedules.attention.latent.problem import Halves, packed_heads
from tirsched.schedules.attention.launches import Launches
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Mma, Sizes
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.attention.shares import Shares
from tirsched.schedules.core.case import Case, StandIn
from tirsched.tir_kernels._attention.workspace import LEAST_LATENT_KEYS


@dataclass(frozen=True)
class _Launches(Launches):
    config: Any

    @property
    def _packed_heads(self) -> int:
        return packed_heads(self.problem.heads, self.config.rows)

    @property
    def _ctas_per_sm(self) -> int:
        return model.occupancy(self.problem, Sizes(1, 1, 1), self.config, self.gpu).ctas_per_sm

    def _division(self, scheduler: TileScheduler, start: Expr) -> Shares:
        ctas = self.gpu.sms * self._ctas_per_sm
        return Shares(scheduler, self.config.keys, LEAST_LATENT_KEYS, ctas, ctas, start)

    def _emit(self, scheduler: TileScheduler, summary: MaskSummary | None, division: Any) -> None:
        problem, config, shares = self.problem, self.config, division.bound()
        if isinstance(config, Halves):
            hopper.Kernel(problem, config, shares).emit(self.gpu)
        else:
            ampere.Kernel(problem, config, None, shares).emit(self.gpu, self._ctas_per_sm)


class LatentCase(AttentionCase):
    config_types, _packs_heads = (Halves, Mma), True

    def candidates(self) -> list[Any]:
        return model.candidates(self.problem, self.sizes, self.gpu)

    def fits(self, config: Any) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def _launches(self, config: Any) -> Launches:
        return _Launches(self.description, self.problem, config, self.gpu)

    def launches(self, config: Any) -> int:
        return 2 + self.attention.zeroed

    def times_us(self, own: Any, later: Case[Any], theirs: Any) -> tuple[float, float]:
        if not self.fits(theirs) or later.problem.tma != self.problem.tma:
            return super().times_us(own, later, theirs)
        mine, other = (
            model.estimate_us(self.problem, self.sizes, c, self.gpu) for c in (own, theirs)
        )
        return mine, other

    def stand_in(self) -> StandIn:
        problem = self.problem
        sizes = self.sizes._asdict() | {
            "dim": problem.v_dim,
            "rope_dim": problem.dim - problem.v_dim,
        }
        return "latent_attention", self.description.arguments | sizes | {
            "causal": problem.causal,
            "scale": None,
        }

    def explain(self, config: Any) -> dict[str, str]:
        form = "Ampere: cp.async, and mma.sync in warps that each take a quarter of the columns"
        if isinstance(config, Halves):
            form = "Hopper: TMA, and wgmma in 2 warpgroups that each take half of the columns"
        return {
            "form": form,
            "tile": f"{config.rows} rows x {config.keys} keys",
            "stages": str(config.stages if isinstance(config, Halves) else config.slots),
            **model.occupancy(self.problem, self.sizes, config, self.gpu).explain(),
        }
