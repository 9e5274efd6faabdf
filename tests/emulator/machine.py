"""Memory, barriers, warps and their scheduling."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

LANES = np.arange(32)
POISON = 0xFF  # NaN in every float type
SHARED_START, PEER_STRIDE = 1024, 1 << 24


def each_lane(value):
    """Several times as fast as `np.broadcast_to`."""
    return value if np.shape(value) == (32,) else np.full(32, value)


class Memory:
    def __init__(self, data):
        self.data = data

    def _bytes(self, offsets, size):
        offsets = np.asarray(offsets, np.int64)
        assert not (offsets % size).any(), "misaligned access"
        assert ((offsets >= 0) & (offsets + size <= len(self.data))).all(), "access out of bounds"
        return offsets[..., None] + np.arange(size)

    def read(self, offsets, dtype, count=1):
        """`count` values at each byte offset, along a new last axis."""
        return self.data[self._bytes(offsets, np.dtype(dtype).itemsize * count)].view(dtype)

    def write(self, offsets, values):
        data = np.ascontiguousarray(values).view(np.uint8)
        self.data[self._bytes(offsets, data.shape[-1])] = data

    def poison(self, offsets, size):
        self.data[self._bytes(offsets, size)] = POISON


@dataclass
class Pointer:
    memory: Memory
    offset: np.ndarray


@dataclass
class MemoryBarrier:
    expected: int
    pending: int
    owed: int = 0  # bytes
    parity: int = 0
    copies: list = field(default_factory=list)

    def update(self, arrivals=0, owed=0):
        self.pending -= arrivals
        self.owed += owed
        assert self.pending >= 0, "too many arrivals"
        if self.pending == self.owed == 0:
            self.pending, self.parity = self.expected, self.parity ^ 1


@dataclass
class Rendezvous:
    arrived: int = 0
    round: int = 0
    sites: dict = field(default_factory=dict)  # where each round is awaited

    def arrive(self, needed):
        """Returns the round to wait out."""
        current, self.arrived = self.round, self.arrived + 1
        if self.arrived == needed:
            self.arrived, self.round = 0, current + 1
        return current


class Cta:
    def __init__(self, cluster, rank, threads):
        self.cluster, self.rank, self.threads = cluster, rank, threads
        self.allocations, self.arena, self.mbarriers = {}, None, {}
        self.barriers, self.running = defaultdict(Rendezvous), -(-threads // 32)

    def owner(self, address):
        """The CTA that a shared address lies in, and the offsets there."""
        (rank,) = set(np.ravel(address // PEER_STRIDE).tolist())
        peer = self.cluster.ctas[rank]
        assert peer.running, "a CTA that has ended was accessed"
        return peer, address.astype(np.int64) % PEER_STRIDE - SHARED_START


class Cluster:
    def __init__(self, size, threads):
        self.ctas = [Cta(self, rank, threads) for rank in range(size)]
        self.barrier, self.events = Rendezvous(), 0


class Warp:
    def __init__(self, cta, index, values):
        self.cta, self.values = cta, dict(values)
        self.threads = index * 32 + LANES
        self.mask = self.threads < (cta.threads if cta else 1)
        self.open, self.groups = defaultdict(list), defaultdict(list)
        self.cluster_round = None

    def commit(self, kind):
        self.groups[kind].append(self.open.pop(kind, []))

    def drain(self, kind, pending):
        while len(self.groups[kind]) > pending:
            for finish in self.groups[kind].pop(0):
                finish()


def run_grid(ctas, cluster_size, threads, start):
    """`start(warp, cta_index)` is a generator that yields whenever its warp has to wait."""
    assert ctas > 0 and ctas % cluster_size == 0, "the grid cannot be launched"
    order = random.Random(0)
    # The last goes first, so that a store past a tile's end is not put right by the next CTA.
    for first in reversed(range(0, ctas, cluster_size)):
        cluster = Cluster(cluster_size, threads)
        running = [
            start(cta, warp, first + cta.rank)
            for cta in cluster.ctas
            for warp in range(cta.running)
        ]
        idle = 0
        while running:
            before = cluster.events, len(running)
            order.shuffle(running)
            running = [warp for warp in running if next(warp, "ended") != "ended"]
            idle = idle + 1 if before == (cluster.events, len(running)) else 0
            assert idle < 3, "deadlock"
