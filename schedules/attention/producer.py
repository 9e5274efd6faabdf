"""The Hopper form's producer: it picks tiles and blocks, and streams them in with a header each."""

import math

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention import tensors
from tirsched.schedules.attention.key_blocks import BlockIterator, BlockRange
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Problem, Wgmma
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import launch, memory, shuffles, tma
from tirsched.schedules.tiles.channel import Channel, Endpoint, channel_bytes, stage_bytes
from tirsched.schedules.tiles.roles import WarpRoles
from tirsched.schedules.tiles.scheduler import TileQueue
from tirsched.tir_kernels._attention.keys import Sequence

_MASKED, _LAST = 1, 2  # a block's header has these below its number


def tile_queue(scheduler: TileScheduler, gpu: Gpu) -> TileQueue:
    return TileQueue(scheduler.count, gpu.sms, scheduler.attention["workspace"][0])


def _shapes(problem: Problem, config: Wgmma) -> list[tuple[int, int, int]]:
    """`(stages, rows, columns)` of Q, K, V, and the bias if it is staged."""
    keys, values = ((config.stages, config.keys, n) for n in (problem.width, problem.v_width))
    bias = [(config.bias_stages, config.rows, config.keys)] * (problem.bias == "tiles")
    return [(config.q_stages, config.rows, problem.width), keys, values, *bias]


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    return sum(channel_bytes(*shape) for shape in _shapes(problem, config))


class Stages:
    def __init__(
        self, cta: launch.Cta, scheduler: TileScheduler, problem: Problem, config: Wgmma
    ) -> None:
        self.cta, self.scheduler, self.problem, self.config = cta, scheduler, problem, config
        shapes = _shapes(problem, config)
        bases = [cta.shared(stage_bytes(*shape), 1024) for shape in shapes]
        self.q, self.k, self.v, *bias = (
            Channel(cta, base, *shape, 4 * config.warpgroups)
            for base, shape in zip(bases, shapes, strict=True)
        )
        self.bias = bias[0] if bias else None


class TileHeader:
    """A tile in registers. Only what the consumers cannot know travels; `b` is -1 for none."""

    def __init__(self, scheduler: TileScheduler) -> None:
        self.attention = attention = scheduler.attention
        self.words = code.registers("tile", 8 if attention.keys.is_ragged else 4, "int32", -1)

    @property
    def is_tile(self) -> Expr:
        return self.words[0] >= 0

    @property
    def tile(self) -> Tile:
        b, head_group, row, _, *lengths = self.words
        return Tile(
            Sequence(b, *lengths) if lengths else self.attention.sequence(b), head_group, row
        )

    def set(self, tile: Tile) -> None:
        b, *lengths = tile.sequence
        for word, value in zip(
            self.words, [b, tile.head_group, tile.row, 0, *lengths], strict=False
        ):
            code.assign(word, value)

    def copy(self, other: "TileHeader") -> None:
        self.set(other.tile)

    def read(self, address: Expr) -> None:
        for at in range(0, len(self.words), 4):
            for word, value in zip(
                self.words[at:], memory.load_shared(address + 4 * at, 4, "int32"), strict=False
            ):
                code.assign(word, value)


def read_block_header(address: Expr) -> tuple[Expr, Expr, Expr]:
    """The block, whether it needs masking, and whether it is its tile's last."""
    (word,) = memory.load_shared(address, 1, "int32")
    return word >> 2, (word & _MASKED) > 0, (word & _LAST) > 0


class Producer:
    """A whole warp runs this, and one lane of it starts the copies."""

    def __init__(self, stages: Stages, summary: MaskSummary | None, roles: WarpRoles) -> None:
        self.stages, self.summary, self.scheduler, self.cta = (
            stages,
            summary,
            stages.scheduler,
            stages.cta,
        )
        attention, config = self.attention, self.config = stages.scheduler.attention, stages.config
        self.piece = math.gcd(
            attention.keys.page, config.keys
        )  # rows that are contiguous in a tensor
        boxes = {
            "q": (stages.q, config.rows),
            "k": (stages.k, self.piece),
            "v": (stages.v, self.piece),
        }
        layouts = {name: tensors.layout(attention, name) for name in boxes}
        if stages.bias:
            boxes["bias"] = stages.bias, config.rows
            layouts["bias"] = tensors.matrix_layout(stages.scheduler.variant.score.matrix)
        self.maps = {
            name: tma.TensorMap(self.cta, layouts[name], rows, channel.first.panel_columns)
            for name, (channel, rows) in boxes.items()
        }
        with code.when(roles.warp == 1), launch.one_lane():
            for tensor_map in self.maps.values():
                tensor_map.prefetch_descriptor()

    def run(self, ctas: Expr) -> None:
        stages, scheduler = self.stages, self.scheduler
        self.q, self.k, self.v = (channel.start() for channel in (stages.q, stages.k, stages.v))
        self.bias = stages.bias.start() if stages.bias else None
        # Values follow one block behind their keys, as they are used one step later.
        self.behind, self.block_behind = TileHeader(scheduler), code.variable("block_behind", 0)
        with tile_queue(scheduler, self.cta.gpu).each(self.cta.index, ctas, self.cta.lane) as index:
            tile = scheduler.tile(index)
            with code.when(scheduler.exists(tile)):
                self._load_tile(tile)
        self._send_values()
        with launch.one_lane():
            self.q.producer_acquire(0, [ex.i32(-1)])

    def _load_tile(self, tile: Tile) -> None:
        sequence, keys, header = tile.sequence, self.config.keys, TileHeader(self.scheduler)
        header.set(tile)
        where = tensors.at(sequence.b, tile.head_group)
        with launch.one_lane():
            full = self.q.producer_acquire(self.q.tile.size, header.words)
            self.maps["q"].load(self.q.tile, sequence.first_query + tile.row, 0, where, full)
        self.q.advance()

        classes = self.summary.classes_of(tile) if self.summary else None
        blocks = BlockIterator(BlockRange(self.scheduler, tile, keys), classes, self.cta.lane)
        more = code.variable("more", 1)
        with code.repeat_while(more > 0):
            # A tile that sees no key still takes one step, over a block that is masked whole.
            block = kept(code.select(blocks.running, blocks.block, 0))
            masked = kept(ex.i32(tirx.any(~blocks.running, blocks.needs_masking)))
            blocks.advance()
            code.assign(more, blocks.running)
            self._send(
                "k", self.k, tile, block, [block * 4 + masked * _MASKED + (1 - more) * _LAST]
            )
            self._send_values()
            self.behind.set(tile)
            code.assign(self.block_behind, block)
            if self.bias:
                with launch.one_lane():
                    full = self.bias.producer_acquire(self.bias.tile.size)
                    self.maps["bias"].load(self.bias.tile, tile.row, block * keys, where, full)
                self.bias.advance()

    def _send_values(self) -> None:
        with code.when(self.behind.is_tile):
            self._send("v", self.v, self.behind.tile, self.block_behind, [])
        with code.otherwise():  # the first step multiplies whatever is there, and drops the result
            with launch.one_lane():
                self.v.producer_acquire(0)
            self.v.advance()

    def _send(self, name: str, end: Endpoint, tile: Tile, block: Expr, header: list[Expr]) -> None:
        keys, sequence, head = self.attention.keys, tile.sequence, self.scheduler.key_head(tile)
        first, pieces = block * self.config.keys, self.config.keys // self.piece
        if keys.page:  # each lane looks up one piece's page
            last = ex.i32(self.attention.capacity) - 1
            row = kept(tirx.min(first + self.cta.lane % pieces * self.piece, last))
            own = kept(keys.outer_of(name, sequence, row))
            outers = [shuffles.from_lane(own, piece) for piece in range(pieces)]
        else:
            outers = [keys.outer_of(name, sequence, first)]
        with launch.one_lane():
            full = end.producer_acquire(end.tile.size, header)
            for piece, outer in enumerate(outers):
                target = end.tile.row_range(piece * self.piece, self.piece)
                row = keys.row_of(sequence, first + piece * self.piece)
                self.maps[name].load(target, row, 0, tensors.at(outer, head), full)
        end.advance()
