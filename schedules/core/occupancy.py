"""How many of a grid's CTAs run at once, and in how many waves."""

from dataclasses import dataclass

from tirsched.schedules.core.hardware import Gpu
from tirsched.tir_kernels._integers import ceil_div


@dataclass
class Occupancy:
    """A grid of `tiles` units of work, each taking one CTA's resources."""

    gpu: Gpu
    tiles: int
    threads: int
    registers: int
    shared: int
    cluster: int = 1

    def __post_init__(self) -> None:
        self.ctas_per_sm = self.gpu.ctas_per_sm(self.threads, self.registers, self.shared)
        self.slots = self.ctas_per_sm * self.gpu.clusters(self.cluster) * self.cluster
        self.waves = ceil_div(self.tiles, max(self.slots, 1))

    @property
    def last_wave_fill(self) -> float:
        return self.tiles / self.slots - (self.waves - 1)

    def explain(self) -> dict[str, str]:
        return {
            "threads": str(self.threads),
            "shared memory": f"{self.shared} bytes",
            "registers": f"{self.registers} (model)",
            "CTAs per SM": str(self.ctas_per_sm),
            "waves": f"{self.waves}, the last {self.last_wave_fill:.0%} full",
        }
