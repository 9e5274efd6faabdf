"""A kernel's launch: its threads, its shared memory, and its order after the previous kernel."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, Stmt

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import cast, i32, u32
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles.shuffles import ALL_LANES, from_lane
from tirsched.tir_kernels._integers import round_up

_RELEASE_SHARED = """__device__ __forceinline__ void release_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
"""
_arch: ContextVar[int] = ContextVar("arch")


@dataclass
class Cta:
    gpu: Gpu
    index: Expr
    thread: Expr
    threads: int
    cluster: int
    shared_base: Expr
    shared_size: int
    host: list[Stmt]  # runs before the launch
    shared_used: int = 0

    @property
    def lane(self) -> Expr:
        return self.thread % WARP

    @property
    def warp(self) -> Expr:
        return self.thread // WARP

    @property
    def rank(self) -> Expr:
        """This CTA's place in its cluster."""
        return self.index % self.cluster

    def uniform_warp(self) -> Expr:
        """`warp`, in a form that the compiler knows to be the same in every lane."""
        return from_lane(self.warp, 0)

    def shared(self, size: int, alignment: int = 16) -> Expr:
        """The address of `size` fresh bytes of shared memory."""
        offset = round_up(self.shared_used, alignment)
        self.shared_used = offset + size
        assert self.shared_used <= self.shared_size, "the model and the kernel disagree"
        return self.shared_base + offset

    def await_previous_kernel(self, plainly_read: Iterable[Buffer]) -> None:
        await_previous_kernel(self.gpu, plainly_read, self.index | self.thread)

    def sync(self) -> None:
        code.ptx("bar.sync", u32(0))

    def sync_cluster(self) -> None:
        """It orders only shared memory: a full fence takes about a microsecond."""
        if self.cluster == 1:
            return self.sync()
        code.emit(T.cuda.func_call("release_shared", source_code=_RELEASE_SHARED))
        code.ptx("barrier.cluster.arrive.relaxed")
        code.ptx("barrier.cluster.wait")


def arch() -> int:
    """Of the kernel that is being emitted."""
    return _arch.get()


def sync_warp() -> None:
    code.ptx("bar.warp.sync", ALL_LANES)


def sync_threads(barrier: Value, threads: int) -> None:
    """A barrier, numbered 1 to 15, among some whole warps."""
    code.ptx("bar.sync", u32(barrier), u32(threads))


def sync_roles(barrier: Value, threads: int) -> None:
    """For warps that reach it in different branches, which `bar.sync` does not allow."""
    code.ptx("barrier.sync", u32(barrier), u32(threads))


def arrive(barrier: Value, threads: int) -> None:
    """Counts toward `sync_threads`, without waiting."""
    code.ptx("bar.arrive", u32(barrier), u32(threads))


def one_lane() -> AbstractContextManager[None]:
    """Always the same lane of the warp (Hopper). TMA then needs no loop over the active lanes."""
    return code.when(code.variable("elected", i32(T.cuda.elect_sync())) != 0)


def in_peer(address: Expr, rank: Value) -> Expr:
    """The same shared address in another CTA of the cluster."""
    return i32(code.computed("mapa.shared::cluster.u32", "uint32", u32(address), u32(rank)))


@contextmanager
def kernel(
    gpu: Gpu, ctas: Value, threads: int, shared: int, ctas_per_sm: int = 1, cluster: int = 1
) -> Iterator[Cta]:
    """Device code. `ctas_per_sm` is a promise to the compiler, which caps the registers."""
    host: list[Stmt] = []
    shared = max(shared, 16)
    with code.recording() as device, ExitStack() as scopes:
        scopes.callback(_arch.reset, _arch.set(gpu.arch))
        if cluster > 1:
            _launch_axis(scopes, "clusterCtaIdx.x", cluster)
        index = _launch_axis(scopes, "blockIdx.x", ctas)
        thread = _launch_axis(scopes, "threadIdx.x", threads)
        scopes.enter_context(code.attribute("tirx.launch_bounds_min_blocks_per_sm", ctas_per_sm))
        # TVM would otherwise add barriers of its own, which deadlock among warp roles.
        scopes.enter_context(code.attribute("hand_threaded", 1))
        # It would also shrink the arena to the one element whose address it sees taken.
        scopes.enter_context(code.attribute("tirx.dyn_smem_bytes", shared))
        arena = code.allocate("arena", shared, "uint8", "shared.dyn", 1024)
        base = i32(T.cuda.cvta_generic_to_shared(tirx.address_of(arena[0])))
        index, thread = code.variable("cta", i32(index)), code.variable("thread", i32(thread))
        yield Cta(gpu, index, thread, threads, cluster, code.variable("shared", base), shared, host)
    for statement in (*host, *device):
        code.emit(statement)


def _launch_axis(scopes: ExitStack, tag: str, extent: Value) -> Expr:
    size = cast("int64", extent)
    axis = tirx.IterVar(
        ir.Range.from_min_extent(cast("int64", 0), size),
        tirx.Var(tag.replace(".", "_"), "int64"),
        tirx.IterVar.ThreadIndex,
        tag,
    )
    scopes.enter_context(code.attribute("thread_extent", size, axis))
    return axis.var


def expose(gpu: Gpu, plainly_read: Iterable[Buffer], rank: Expr) -> None:
    """Keeps ordinary loads of these inputs from moving across the wait for the previous kernel.

    The compiler takes an input for constant unless its address has escaped, here into a prefetch.
    Only the thread of `rank` 0 in the grid runs those: requests for one address queue up in L2.
    """
    with code.when(gpu.hopper and rank < 1):
        for source in plainly_read:
            code.ptx("prefetch.global.L2", tirx.address_of(source[(0,) * len(source.shape)]))


def await_previous_kernel(gpu: Gpu, plainly_read: Iterable[Buffer], rank: Expr) -> None:
    """On Hopper a kernel starts early, and must pass this point before it uses a tensor."""
    if gpu.hopper:
        expose(gpu, plainly_read, rank)
        code.ptx("griddepcontrol.wait")
        start_next_kernel(gpu)


def start_next_kernel(gpu: Gpu) -> None:
    """Lets it run up to its own wait, which lasts until this kernel has ended."""
    if gpu.hopper:
        code.ptx("griddepcontrol.launch_dependents")
