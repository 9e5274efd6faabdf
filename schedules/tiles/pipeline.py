"""The staged pipeline on Hopper: a ring of slots between a producer warp and consumer warps."""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import u32
from tirsched.schedules.tiles import launch

_BARRIER = 8


def barrier_bytes(stages: int) -> int:
    return 2 * stages * _BARRIER


class PipelineState:
    """A slot of the ring, and the parity of the phase."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.slot, self.phase = code.variable("slot", 0), code.variable("phase", 0)

    def advance(self) -> None:
        wraps = code.variable("wraps", self.slot == self.stages - 1)
        code.assign(self.phase, code.select(wraps, self.phase ^ 1, self.phase))
        code.assign(self.slot, code.select(wraps, 0, self.slot + 1))


class Pipeline:
    """Each slot has a barrier that says it is full, and one that says it is free again.

    With multicast, `multicast_ctas` CTAs write into each other's slots, so all must free them.
    """

    def __init__(
        self,
        cta: launch.Cta,
        stages: int,
        consumer_warps: int,
        multicast_ctas: int = 1,
        producers: int = 1,
    ) -> None:
        self.cta, self.stages, self.multicast_ctas = cta, stages, multicast_ctas
        self._full = cta.shared(barrier_bytes(stages), _BARRIER)
        self._free = self._full + stages * _BARRIER
        # With a lane for each barrier, ptxas would loop over the lanes, and fence in every turn.
        with code.when(cta.thread < 1), code.unrolled(stages, "slot") as slot:
            counts = (self._full, producers), (self._free, consumer_warps * multicast_ctas)
            for first, arrivals in counts:
                address = u32(first + slot * _BARRIER)
                code.ptx("mbarrier.init.shared::cta.b64", address, u32(arrivals))

    def start(self) -> PipelineState:
        return PipelineState(self.stages)

    def producer_acquire(self, at: PipelineState, size: Value) -> Expr:
        """Waits for a free slot. Returns the barrier on which `size` bytes of copies must land."""
        self.wait_empty(at)
        return self.expect_bytes(at, size)

    def wait_empty(self, at: PipelineState) -> None:
        _await(self._free + at.slot * _BARRIER, at.phase ^ 1)

    def expect_bytes(self, at: PipelineState, size: Value) -> Expr:
        full = self._full + at.slot * _BARRIER
        code.ptx("mbarrier.arrive.expect_tx.shared::cta.b64", u32(full), u32(size))
        return full

    def producer_commit(self, at: PipelineState) -> None:
        """A further producer, a whole warp, has stored its part of the slot."""
        full = self._full + at.slot * _BARRIER
        code.ptx("mbarrier.arrive.shared::cta.b64", u32(full), pred=self.cta.lane < 1)

    def commit_copies(self, at: PipelineState) -> None:
        """This producer thread arrives once the `cp.async` that it started have landed."""
        code.ptx(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64", u32(self._full + at.slot * _BARRIER)
        )

    def producer_tail(self, at: PipelineState) -> None:
        """The producer keeps its CTA alive until the peers have freed, and so signalled, all."""
        with code.loop(self.stages if self.multicast_ctas > 1 else 0, "slots", unroll=False):
            self.wait_empty(at)
            at.advance()

    def wait_full(self, at: PipelineState) -> None:
        _await(self._full + at.slot * _BARRIER, at.phase)

    def order_after(self, at: PipelineState, values: list[Expr]) -> None:
        """Keeps what follows behind the work on `values`, none of which is negative.

        ptxas moves a wgmma wait above any arithmetic, which then overlaps nothing. It cannot move
        it above this wait for a slot that is already full, whose parity seems to need `values`.
        """
        never = sum(values[1:], values[0]) < 0
        _await(self._full + at.slot * _BARRIER, code.select(never, at.phase ^ 1, at.phase))

    def release(self, slot: Expr) -> None:
        """Every consumer warp calls this once it has read the slot."""
        free, lane = self._free + slot * _BARRIER, self.cta.lane
        if self.multicast_ctas == 1:
            code.ptx("mbarrier.arrive.shared::cta.b64", u32(free), pred=lane < 1)
        else:
            remote = launch.in_peer(free, lane % self.multicast_ctas)
            code.ptx(
                "mbarrier.arrive.shared::cluster.b64", u32(remote), pred=lane < self.multicast_ctas
            )


def _await(barrier: Expr, parity: Expr) -> None:
    done = code.variable("done", 0, "uint32")
    with code.repeat_while(done == u32(0)):
        code.ptx("mbarrier.try_wait.parity.shared::cta.b64", done, u32(barrier), u32(parity))


def publish_barriers(cta: launch.Cta) -> None:
    """Makes new rings visible to the copy engine, and to the cluster."""
    code.ptx("fence.mbarrier_init.release.cluster")
    code.ptx("fence.proxy.async.shared::cta")
    cta.sync_cluster()
