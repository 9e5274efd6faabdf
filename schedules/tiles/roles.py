"""Warp specialisation on Hopper: one warpgroup produces tiles, and the others consume them."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import registers_at_launch
from tirsched.schedules.tiles import launch
from tirsched.schedules.tiles.wgmma import WARPGROUP

PRODUCER_REGISTERS = 40


class WarpRoles:
    """Warpgroup 0 produces, and gives most of its registers to the others, which consume."""

    def __init__(self, cta: launch.Cta, producer_registers: int = PRODUCER_REGISTERS) -> None:
        self.warp = cta.uniform_warp()
        self.consumers = cta.threads // WARPGROUP - 1
        self._producer_registers = producer_registers

    @property
    def consumer_warp(self) -> Expr:
        return self.warp - 4

    @contextmanager
    def producer(self) -> Iterator[None]:
        with code.when(self.warp < 4):
            if self.consumers > 1:
                code.ptx("setmaxnreg.dec.sync.aligned.u32", self._producer_registers)
            yield

    @contextmanager
    def consumer(self) -> Iterator[None]:
        """Must follow `producer` directly: ptxas wants the roles to be one `if` and its `else`."""
        with code.otherwise():
            if self.consumers > 1:
                limit = consumer_registers(self.consumers, self._producer_registers)
                code.ptx("setmaxnreg.inc.sync.aligned.u32", limit)
            yield


class PingPong:
    """Warpgroups use the tensor cores in a fixed order, so that one's other work hides behind the
    next one's products. It takes the barriers 1 to `groups`.
    """

    def __init__(self, group: Expr, groups: int) -> None:
        self.group, self.groups = group, groups
        with code.when(group == groups - 1):
            self.pass_on()

    def take(self) -> None:
        launch.sync_threads(1 + self.group, 2 * WARPGROUP)

    def pass_on(self) -> None:
        following = code.select(self.group == self.groups - 1, 0, self.group + 1)
        launch.arrive(1 + following, 2 * WARPGROUP)

    def end(self) -> None:
        """The first group takes the turn that the last one passed on."""
        with code.when(self.group == 0):
            self.take()


def consumer_registers(consumers: int, producer_registers: int = PRODUCER_REGISTERS) -> int:
    """The registers of each consumer thread: the CTA's own, less the producer's."""
    if consumers == 1:
        return 255
    at_launch = registers_at_launch(WARPGROUP * (consumers + 1))
    return (at_launch * (consumers + 1) - producer_registers) // consumers // 8 * 8
