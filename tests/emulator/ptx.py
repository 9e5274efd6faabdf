"""The PTX instructions that the kernels use, after the PTX ISA's description of each."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from emulator.machine import (
    LANES,
    PEER_STRIDE,
    SHARED_START,
    Memory,
    MemoryBarrier,
    Pointer,
    each_lane,
)

_NO_EFFECT = (
    "fence",
    "prefetch",
    "griddepcontrol",
    "setmaxnreg",
    "wgmma_fence",
    "cp_async_bulk_prefetch",
    "cp_async_bulk_tensor_prefetch",
    "bar_warp_sync",
)
_HALF = {"f16": "float16", "bf16": "bfloat16"}
_OTHER_OPERANDS = {"e4m3": "float8_e4m3fn", "tf32": "float32", "s8": "int8"}
_ROW, _COLUMN = LANES // 4, LANES % 4 * 2


class Operand(NamedTuple):
    value: Any
    place: Any


def find(name):
    """The method for the longest family that `name` starts with."""
    if name.startswith(_NO_EFFECT):
        return lambda instruction: None
    families = [m for m in vars(Instruction) if f"{name}_".startswith(f"{m}_")]
    assert families, f"{name} is not emulated"
    return getattr(Instruction, max(families, key=len))


def encode_tensor_map(handle, memory, rank, swizzle, *numbers):
    numbers, item, swizzle = [int(number) for number in numbers], 2, 16 << int(swizzle)
    shape, strides, box = numbers[:rank], numbers[5 : 4 + rank], numbers[10 : 10 + rank]
    assert min(shape) > 0 and all(s % 16 == 0 for s in strides) and max(box) <= 256
    assert box[0] * item == swizzle
    if isinstance(memory, Pointer):
        memory = Memory(memory.memory.data[memory.offset[0] :])
    handle.update(
        memory=memory, shape=shape, strides=[item, *strides], box=box, swizzle=swizzle, item=item
    )
    return np.int32(0)


def _swizzled(offsets, swizzle):
    return offsets ^ (offsets >> 7 & swizzle // 16 - 1) << 4


def _box(tensor_map, corner, start):
    """Each element's offset in the tensor, whether it exists there, and its shared offset."""
    assert start % max(128, 8 * tensor_map["swizzle"]) == 0, "misaligned TMA tile"
    at = (
        np.indices(tensor_map["box"][::-1]).reshape(len(corner), -1)[::-1]
        + np.array(corner)[:, None]
    )
    inside = ((at >= 0) & (at < np.array(tensor_map["shape"])[:, None])).all(axis=0)
    shared = _swizzled(start + np.arange(at.shape[1]) * tensor_map["item"], tensor_map["swizzle"])
    return np.array(tensor_map["strides"]) @ at, inside, shared


class Instruction:
    def __init__(self, warp, words, operands):
        self.warp, self.cta, self.words, self.operands = warp, warp.cta, words, operands

    def get(self, index):
        value = self.operands[index].value(self.warp)
        return each_lane(value) if isinstance(value, np.ndarray | np.generic) else value

    def one(self, index):
        (value,) = set(self.get(index)[self.warp.mask].tolist())
        return value

    def put(self, index, values):
        place = self.operands[index].place(self.warp)
        np.copyto(place, each_lane(values).view(place.dtype), where=self.warp.mask)

    def whole_warp(self):
        assert self.warp.mask.all(), "a warp-wide instruction ran diverged"

    def address(self, index, lanes=None):
        """`(memory, the active lanes' offsets)`."""
        address, lanes = self.get(index), self.warp.mask if lanes is None else lanes
        if hasattr(address, "memory"):
            return address.memory, address.offset[lanes]
        owner, offsets = self.cta.owner(address[lanes])
        assert owner is self.cta or "shared::cluster" in self.words
        return owner.arena, offsets

    @property
    def half(self):
        for word, dtype in _OTHER_OPERANDS.items():
            if word in self.words:
                return dtype
        return next(
            _HALF[w.removesuffix("x2")] for w in self.words if w.removesuffix("x2") in _HALF
        )

    def pairs(self, index):
        return self._numbers(self.get(index).copy()).reshape(32, -1)

    def _numbers(self, bits):
        if "tf32" in self.words:
            bits = bits.view(np.uint32) & np.uint32(0xFFFFE000)
        return bits.view(self.half).astype(np.float64)

    def put_pairs(self, index, values):
        self.put(index, np.ascontiguousarray(values.astype(self.half)).view(np.uint32)[:, 0])

    # Arithmetic

    def mov(self):
        self.put(0, self.get(1).astype(np.uint64) | self.get(2).astype(np.uint64) << np.uint64(32))

    def lop3(self):
        combine = {0xEA: np.bitwise_or, 0x6A: np.bitwise_xor}[self.one(4)]
        self.put(0, combine(self.get(1) & self.get(2), self.get(3)))

    def prmt(self):
        source = np.stack([self.get(1), self.get(2)], axis=1).view(np.uint8)
        selectors = self.get(3).astype(np.int64)[:, None] >> 4 * np.arange(4) & 15
        assert (selectors < 8).all(), "sign replication is not emulated"
        chosen = np.take_along_axis(source, selectors, axis=1)
        self.put(0, np.ascontiguousarray(chosen).view(np.uint32)[:, 0])

    def fma_half(self):
        self.put_pairs(0, self.pairs(1) * self.pairs(2) + self.pairs(3))

    def cvt(self):
        if "satfinite" in self.words:
            pairs = np.stack([self.get(2), self.get(1)], axis=1).clip(-448, 448)
            return self.put(0, pairs.astype("float8_e4m3fn").view(np.uint16)[:, 0])
        if "e4m3x2" in self.words:
            return self.put_pairs(0, self.get(1).copy().view("float8_e4m3fn").reshape(32, 2))
        if "sat" in self.words:
            return self.put(0, np.nan_to_num(self.get(1)).clip(0, 1))
        self.put_pairs(0, np.stack([self.get(2), self.get(1)], axis=1))

    def bfind(self):
        self.put(0, np.array([int(word).bit_length() - 1 for word in self.get(1)], np.int32))

    def atom(self):
        (memory, offsets), olds = self.address(1), np.zeros(32, np.int32)
        for lane, offset in reversed([*zip(LANES[self.warp.mask], offsets, strict=True)]):
            ((olds[lane],),) = memory.read([offset], np.int32)
            memory.write([offset], np.array([[olds[lane] + self.get(2)[lane]]], np.int32))
        self.put(0, olds)

    def redux_sync(self):
        self.whole_warp()
        combine = np.sum if "add" in self.words else np.min if "min" in self.words else np.max
        self.put(0, np.int32(combine(self.get(1))))

    def shfl_sync(self):
        self.whole_warp()
        lane = self.get(2).astype(np.int64)
        source = lane if "idx" in self.words else LANES ^ lane
        self.put(
            0,
            self.get(1)[
                np.where(lane <= LANES, LANES - lane, LANES) if "up" in self.words else source
            ],
        )

    def vote_sync(self):
        self.whole_warp()
        votes = self.get(1).astype(bool)
        ballot = (votes.astype(np.int64) << LANES).sum()
        self.put(
            0,
            np.uint32(
                ballot
                if "ballot" in self.words
                else votes.all()
                if "all" in self.words
                else votes.any()
            ),
        )

    # Loads and stores

    def ld(self):
        values, address = np.zeros((32, len(self.operands) - 1), np.uint32), self.get(-1)
        ranks = np.zeros(32) if hasattr(address, "memory") else each_lane(address) // PEER_STRIDE
        for rank in np.unique(ranks[self.warp.mask]):  # lanes may read different CTAs
            lanes = self.warp.mask & (ranks == rank)
            memory, offsets = self.address(-1, lanes)
            values[lanes] = memory.read(offsets, np.uint32, values.shape[1])
        for index in range(values.shape[1]):
            self.put(index, values[:, index].copy())

    def st(self):
        memory, offsets = self.address(0)
        values = np.stack([self.get(i) for i in range(1, len(self.operands))], axis=1)
        memory.write(offsets, values[self.warp.mask])

    def ldmatrix(self):
        self.whole_warp()
        memory, offsets = self.address(-1)
        matrices = memory.read(offsets, np.uint16, 8).reshape(4, 8, 8)
        matrices = matrices.transpose(0, 2, 1) if "trans" in self.words else matrices
        for index, matrix in enumerate(matrices):
            self.put(index, matrix.reshape(64).copy().view(np.uint32))

    def stmatrix(self):
        self.whole_warp()
        memory, offsets = self.address(0)
        matrices = np.stack([self.get(i) for i in range(1, 5)]).view(np.uint16).reshape(4, 8, 8)
        matrices = matrices.transpose(0, 2, 1) if "trans" in self.words else matrices
        memory.write(offsets, matrices.reshape(32, 8))

    def movmatrix(self):
        self.whole_warp()
        matrix = self.get(1).copy().view(np.uint16).reshape(8, 8)
        self.put(0, matrix.T.reshape(64).copy().view(np.uint32))

    def mapa(self):
        self.put(0, self.get(1) % np.uint32(PEER_STRIDE) + self.get(2) * np.uint32(PEER_STRIDE))

    def cp_async_cg(self):
        (target, places), (source, offsets) = self.address(0), self.address(1)
        present = self.get(3)[self.warp.mask] > 0
        values = np.zeros((len(places), 4), np.uint32)
        values[present] = source.read(offsets[present], np.uint32, 4)
        values[4 * np.arange(4) >= self.get(3)[self.warp.mask, None]] = 0
        target.poison(places, 16)
        self.warp.open["copy"].append(partial(target.write, places, values))

    def cp_async_commit_group(self):
        self.warp.commit("copy")

    def cp_async_wait_all(self):
        self.warp.commit("copy")
        self.warp.drain("copy", 0)

    def cp_async_wait_group(self):
        self.warp.drain("copy", self.one(0))

    # TMA

    def _corner(self, first):
        assert self.warp.mask.sum() == 1
        rank = next(int(word[0]) for word in self.words if re.fullmatch(r"\dd", word))
        return [self.one(first + dimension) for dimension in range(rank)]

    def cp_async_bulk_tensor_g2s(self):
        tensor_map, corner = self.get(1), self._corner(2)
        start, barrier = (self.one(i) % PEER_STRIDE - SHARED_START for i in (0, 2 + len(corner)))
        offsets, inside, places = _box(tensor_map, corner, start)
        item = tensor_map["item"]
        values = np.zeros((len(places), item), np.uint8)
        values[inside] = tensor_map["memory"].read(offsets[inside], np.uint8, item)
        peers = self.one(-1) if "multicast::cluster" in self.words else 1 << self.cta.rank
        for peer in self.cta.cluster.ctas:
            if peers >> peer.rank & 1:
                peer.arena.poison(places, item)
                peer.mbarriers[barrier].copies.append(
                    (partial(peer.arena.write, places, values), values.size)
                )
        self.cta.cluster.events += 1

    def cp_async_bulk_tensor_s2g(self):
        tensor_map, arena = self.get(0), self.cta.arena
        offsets, inside, places = _box(tensor_map, self._corner(1), int(self.address(-1)[1][0]))
        self.warp.open["bulk"].append(
            lambda: tensor_map["memory"].write(
                offsets[inside], arena.read(places[inside], np.uint8, tensor_map["item"])
            )
        )

    def cp_async_bulk_commit_group(self):
        self.warp.commit("bulk")

    def cp_async_bulk_wait_group(self):
        self.warp.drain("bulk", self.one(0))

    # Barriers

    def _mbarriers(self, index):
        self.cta.cluster.events += 1
        for address in self.get(index)[self.warp.mask]:
            owner, offset = self.cta.owner(address)
            yield owner.mbarriers, int(offset)

    def mbarrier_init(self):
        for barriers, offset in self._mbarriers(0):
            barriers[offset] = MemoryBarrier(self.one(1), self.one(1))

    def mbarrier_arrive(self):
        for barriers, offset in self._mbarriers(0):
            barriers[offset].update(1, self.one(1) if "expect_tx" in self.words else 0)

    def cp_async_mbarrier_arrive(self):
        copies = self.warp.open.pop("copy", [])
        for barriers, offset in self._mbarriers(0):

            def land(barrier=barriers[offset]):
                while copies:
                    copies.pop()()
                barrier.update(1)

            barriers[offset].copies.append((land, 0))

    def mbarrier_try_wait(self):
        barrier = self.cta.mbarriers[int(self.address(1)[1][0])]
        yield  # lets the other warps run as far ahead as they can
        while barrier.parity == self.one(2):
            if not barrier.copies:
                yield
                continue
            land, size = barrier.copies.pop(0)
            land()
            if size:
                barrier.update(owed=-size)
        self.cta.cluster.events += 1
        self.put(0, np.uint32(1))

    def _arrive(self):
        self.cta.cluster.events += 1
        barrier = self.cta.barriers[self.one(0) if self.operands else 0]
        threads = self.one(1) if len(self.operands) > 1 else self.cta.threads
        return barrier, barrier.arrive(-(-threads // 32))

    def bar_arrive(self):
        self._arrive()

    def bar_sync(self):
        """It is aligned: all warps that wait must do so at this instruction."""
        barrier = self.cta.barriers[self.one(0) if self.operands else 0]
        site = barrier.sites.setdefault(barrier.round, self.words)
        assert site is self.words, "warps meet at different bar.sync instructions"
        yield from self.barrier_sync()

    def barrier_sync(self):
        barrier, current = self._arrive()
        while barrier.round == current:
            yield

    def barrier_cluster_arrive(self):
        cluster = self.cta.cluster
        cluster.events += 1
        self.warp.cluster_round = cluster.barrier.arrive(len(cluster.ctas) * self.cta.threads // 32)

    def barrier_cluster_wait(self):
        while self.cta.cluster.barrier.round == self.warp.cluster_round:
            yield

    # Tensor cores

    def _left_from_registers(self, first):
        blocks = [self.pairs(first + index).reshape(8, -1) for index in range(4)]
        return np.block([[blocks[0], blocks[2]], [blocks[1], blocks[3]]])

    def _accumulate(self, places, product, keep=True):
        index = np.arange(len(places))[:, None]
        terms = product[_ROW + index // 2 % 2 * 8, _COLUMN + index // 4 * 8 + index % 2]
        for place, term in zip(places, terms, strict=True):
            place = place.view(np.int32) if "s32" in self.words else place
            place[:] = place + term if keep else term

    def mma(self):
        self.whole_warp()
        right = np.hstack([self.pairs(index).reshape(8, -1) for index in (8, 9)])
        places = [operand.place(self.warp) for operand in self.operands[:4]]
        self._accumulate(places, self._left_from_registers(4) @ right.T)

    def _described(self, descriptor, rows, transposed):
        """Reads 32 bytes of each row through a matrix descriptor."""
        start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
        swizzle, row, k = 256 >> (descriptor >> 62), np.asarray(rows)[:, None], np.arange(16)
        if transposed:
            offsets = (
                row * 2 // swizzle * leading + row * 2 % swizzle + k // 8 * stride + k % 8 * swizzle
            )
        else:
            offsets = row // 8 * stride + row % 8 * swizzle + k * 2
        offsets = _swizzled(start + offsets, swizzle) - SHARED_START
        items = self.cta.arena.read(offsets, np.uint16)[..., 0]
        return self._numbers(np.ascontiguousarray(items))

    def _wgmma(self, left, right_at, transposed):
        self.whole_warp()
        columns = next(
            int(m[1]) for word in self.words if (m := re.fullmatch(r"m64n(\d+)k\d+", word))
        )
        places = [operand.place(self.warp) for operand in self.operands[: columns // 2]]
        right = partial(self._described, self.one(right_at), np.arange(columns), transposed)
        keep = self.one(right_at + 1)
        self.warp.open["wgmma"].append(lambda: self._accumulate(places, left() @ right().T, keep))

    def wgmma_f16_ss(self):
        rows = self.warp.threads[0] // 32 % 4 * 16 + np.arange(16)
        self._wgmma(partial(self._described, self.one(-7), rows, self.one(-2)), -6, self.one(-1))

    def wgmma_f16_rs(self):
        """Its registers are read as late as it may end, so a loop that reuses them shows."""
        self._wgmma(partial(self._left_from_registers, -9), -5, self.one(-1))

    def wgmma_fp8_ss(self):
        rows = self.warp.threads[0] // 32 % 4 * 16 + np.arange(16)
        self._wgmma(partial(self._described, self.one(-5), rows, False), -4, False)

    def wgmma_fp8_rs(self):
        self._wgmma(partial(self._left_from_registers, -8), -4, False)

    def wgmma_int_ss(self):
        rows = self.warp.threads[0] // 32 % 4 * 16 + np.arange(16)
        self._wgmma(partial(self._described, self.one(-3), rows, False), -2, False)

    wgmma_bf16_ss, wgmma_bf16_rs, wgmma_tf32_ss = wgmma_f16_ss, wgmma_f16_rs, wgmma_fp8_ss

    def wgmma_commit_group(self):
        self.warp.commit("wgmma")

    def wgmma_wait_group(self):
        self.warp.drain("wgmma", self.one(0))
