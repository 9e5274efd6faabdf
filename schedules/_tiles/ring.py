"""The staged pipeline on Hopper: a ring of slots between a producer warp and consumer warps."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx import Expr

from tirsched.schedules._expr import u32
from tirsched.schedules._hardware import REGISTERS_PER_SM
from tirsched.schedules._tiles import code, launch
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.wgmma import WARPGROUP

_BARRIER = 8
PRODUCER_REGISTERS = 40


def barrier_bytes(stages: int) -> int:
    return 2 * stages * _BARRIER


class Position:
    """A slot of the ring, and the parity of the lap."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.slot, self.lap = code.variable("slot", 0), code.variable("lap", 0)

    def advance(self) -> None:
        wraps = code.variable("wraps", self.slot == self.stages - 1)
        code.assign(self.lap, code.select(wraps, self.lap ^ 1, self.lap))
        code.assign(self.slot, code.select(wraps, 0, self.slot + 1))


class Ring:
    """Each slot has a barrier that says it is full, and one that says it is free again.

    With multicast, `sharers` CTAs write into each other's slots, so all must free them.
    """

    def __init__(
        self, cta: launch.Cta, stages: int, consumer_warps: int, sharers: int = 1, fillers: int = 1
    ) -> None:
        self.cta, self.stages, self.sharers = cta, stages, sharers
        self._full = cta.shared(barrier_bytes(stages), _BARRIER)
        self._free = self._full + stages * _BARRIER
        with code.when(cta.thread < stages):
            for first, arrivals in ((self._full, fillers), (self._free, consumer_warps * sharers)):
                code.ptx(
                    "mbarrier.init.shared::cta.b64",
                    u32(first + cta.thread * _BARRIER),
                    u32(arrivals),
                )

    def start(self) -> Position:
        return Position(self.stages)

    def claim(self, at: Position, size: Value) -> Expr:
        """Waits for a free slot. Returns the barrier on which `size` bytes of copies must land."""
        self.await_free(at)
        return self.expect(at, size)

    def await_free(self, at: Position) -> None:
        _await(self._free + at.slot * _BARRIER, at.lap ^ 1)

    def expect(self, at: Position, size: Value) -> Expr:
        full = self._full + at.slot * _BARRIER
        code.ptx("mbarrier.arrive.expect_tx.shared::cta.b64", u32(full), u32(size))
        return full

    def filled(self, at: Position) -> None:
        """A further filler, a whole warp, has stored its part of the slot."""
        full = self._full + at.slot * _BARRIER
        code.ptx("mbarrier.arrive.shared::cta.b64", u32(full), pred=self.cta.lane < 1)

    def outlast_sharers(self, at: Position) -> None:
        """The producer keeps its CTA alive until the peers have freed, and so signalled, all."""
        with code.loop(self.stages if self.sharers > 1 else 0, "slots", unroll=False):
            self.await_free(at)
            at.advance()

    def await_full(self, at: Position) -> None:
        _await(self._full + at.slot * _BARRIER, at.lap)

    def order_after(self, at: Position, values: list[Expr]) -> None:
        """Keeps what follows behind the work on `values`, none of which is negative.

        ptxas moves a wgmma wait above any arithmetic, which then overlaps nothing. It cannot move
        it above this wait for a slot that is already full, whose parity seems to need `values`.
        """
        never = sum(values[1:], values[0]) < 0
        _await(self._full + at.slot * _BARRIER, code.select(never, at.lap ^ 1, at.lap))

    def release(self, slot: Expr) -> None:
        """Every consumer warp calls this once it has read the slot."""
        free, lane = self._free + slot * _BARRIER, self.cta.lane
        if self.sharers == 1:
            code.ptx("mbarrier.arrive.shared::cta.b64", u32(free), pred=lane < 1)
        else:
            remote = launch.in_peer(free, lane % self.sharers)
            code.ptx("mbarrier.arrive.shared::cluster.b64", u32(remote), pred=lane < self.sharers)


def _await(barrier: Expr, parity: Expr) -> None:
    done = code.variable("done", 0, "uint32")
    with code.repeat_while(done == u32(0)):
        code.ptx("mbarrier.try_wait.parity.shared::cta.b64", done, u32(barrier), u32(parity))


def publish_barriers(cta: launch.Cta) -> None:
    """Makes new rings visible to the copy engine, and to the cluster."""
    code.ptx("fence.mbarrier_init.release.cluster")
    code.ptx("fence.proxy.async.shared::cta")
    cta.sync_cluster()


class Roles:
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


class Turns:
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
    at_launch = REGISTERS_PER_SM // (WARPGROUP * (consumers + 1)) // 8 * 8
    return (at_launch * (consumers + 1) - producer_registers) // consumers // 8 * 8
