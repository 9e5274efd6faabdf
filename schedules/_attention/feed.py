"""The Hopper form's producer: it picks tiles and blocks, and streams them in with a note each."""

import math

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._attention import tensors
from tirsched.schedules._attention.mask import MaskSummary
from tirsched.schedules._attention.problem import Problem, Wgmma
from tirsched.schedules._attention.walk import Span, Walk
from tirsched.schedules._attention.work import Tile, Work
from tirsched.schedules._hardware import Gpu
from tirsched.schedules._tiles import code, launch, memory, ring, tma
from tirsched.schedules._tiles.channel import Channel, End, channel_bytes, stage_bytes
from tirsched.schedules._tiles.code import kept
from tirsched.schedules._tiles.order import TileQueue
from tirsched.tir_kernels._attention_meaning import Attention, Sequence

COUNTER_WORDS = 4  # at the workspace's start
_MASKED, _LAST = 1, 2  # a block's note has these below its number


def plainly_read(attention: Attention) -> list[Buffer]:
    """Every list of lengths, offsets or pages, and the two tensors that are read by elements."""
    return [
        tensor
        for name, tensor in attention.tensors.items()
        if str(tensor.dtype) == "int32" or name in ("bias", "workspace")
    ]


def _queue(work: Work, gpu: Gpu) -> TileQueue:
    return TileQueue(work.count, gpu.sms, work.attention["workspace"][0])


def emit_counter_reset(work: Work, gpu: Gpu) -> None:
    _queue(work, gpu).emit_reset(gpu)


def _shapes(problem: Problem, config: Wgmma) -> list[tuple[int, int, int]]:
    """`(stages, rows, columns)` of Q, K, V, and the bias if it is staged."""
    keys = config.stages, config.keys, problem.width
    bias = [(config.bias_stages, config.rows, config.keys)] * (problem.bias == "tiles")
    return [(config.q_stages, config.rows, problem.width), keys, keys, *bias]


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    return sum(channel_bytes(*shape) for shape in _shapes(problem, config))


class Stages:
    def __init__(self, cta: launch.Cta, work: Work, problem: Problem, config: Wgmma) -> None:
        self.cta, self.work, self.problem, self.config = cta, work, problem, config
        shapes = _shapes(problem, config)
        bases = [cta.shared(stage_bytes(*shape), 1024) for shape in shapes]
        self.q, self.k, self.v, *bias = (
            Channel(cta, base, *shape, 4 * config.warpgroups)
            for base, shape in zip(bases, shapes, strict=True)
        )
        self.bias = bias[0] if bias else None


class TileNote:
    """A tile in registers. Only what the consumers cannot know travels; `b` is -1 for none."""

    def __init__(self, work: Work) -> None:
        self.attention = attention = work.attention
        self.words = code.registers("tile", 8 if attention.ragged_keys else 4, "int32", -1)

    @property
    def is_tile(self) -> Expr:
        return self.words[0] >= 0

    @property
    def tile(self) -> Tile:
        b, unit, row, _, *lengths = self.words
        return Tile(Sequence(b, *lengths) if lengths else self.attention.sequence(b), unit, row)

    def set(self, tile: Tile) -> None:
        b, *lengths = tile.sequence
        for word, value in zip(self.words, [b, tile.unit, tile.row, 0, *lengths], strict=False):
            code.assign(word, value)

    def copy(self, other: "TileNote") -> None:
        self.set(other.tile)

    def read(self, address: Expr) -> None:
        for at in range(0, len(self.words), 4):
            for word, value in zip(
                self.words[at:], memory.load_shared(address + 4 * at, 4, "int32"), strict=False
            ):
                code.assign(word, value)


def read_block_note(address: Expr) -> tuple[Expr, Expr, Expr]:
    """The block, whether it needs masking, and whether it is its tile's last."""
    (word,) = memory.load_shared(address, 1, "int32")
    return word >> 2, (word & _MASKED) > 0, (word & _LAST) > 0


class Producer:
    """A whole warp runs this, and one lane of it starts the copies."""

    def __init__(self, stages: Stages, summary: MaskSummary | None, roles: ring.Roles) -> None:
        self.stages, self.summary, self.work, self.cta = stages, summary, stages.work, stages.cta
        attention, config = self.attention, self.config = stages.work.attention, stages.config
        self.piece = math.gcd(attention.page, config.keys)  # rows that are contiguous in a tensor
        boxes = {
            "q": (stages.q, config.rows),
            "k": (stages.k, self.piece),
            "v": (stages.v, self.piece),
        }
        if stages.bias:
            boxes["bias"] = stages.bias, config.rows
        self.maps = {
            name: tma.TensorMap(
                self.cta, tensors.layout(attention, name), rows, channel.first.panel_columns
            )
            for name, (channel, rows) in boxes.items()
        }
        with code.when(roles.warp == 1), launch.one_lane():
            for tensor_map in self.maps.values():
                tensor_map.prefetch_descriptor()

    def run(self, ctas: Expr) -> None:
        stages, work = self.stages, self.work
        self.q, self.k, self.v = (channel.start() for channel in (stages.q, stages.k, stages.v))
        self.bias = stages.bias.start() if stages.bias else None
        # Values follow one block behind their keys, as they are used one step later.
        self.behind, self.block_behind = TileNote(work), code.variable("block_behind", 0)
        with _queue(work, self.cta.gpu).each(self.cta.index, ctas, self.cta.lane) as index:
            tile = work.tile(index)
            with code.when(work.exists(tile)):
                self._feed(tile)
        self._send_values()
        with launch.one_lane():
            self.q.claim(0, [ex.i32(-1)])

    def _feed(self, tile: Tile) -> None:
        sequence, keys, note = tile.sequence, self.config.keys, TileNote(self.work)
        note.set(tile)
        where = tensors.at(sequence.b, tile.unit)
        with launch.one_lane():
            full = self.q.claim(self.q.tile.size, note.words)
            self.maps["q"].load(self.q.tile, sequence.first_query + tile.row, 0, where, full)
        self.q.advance()

        walk = Walk(Span(self.work, tile, keys), tile, self.summary, self.cta.lane)
        more = code.variable("more", 1)
        with code.repeat_while(more > 0):
            # A tile that sees no key still takes one step, over a block that is masked whole.
            block = kept(code.select(walk.running, walk.block, 0))
            masked = kept(ex.i32(tirx.any(~walk.running, walk.needs_masking)))
            walk.advance()
            code.assign(more, walk.running)
            self._send(
                "k", self.k, tile, block, [block * 4 + masked * _MASKED + (1 - more) * _LAST]
            )
            self._send_values()
            self.behind.set(tile)
            code.assign(self.block_behind, block)
            if self.bias:
                with launch.one_lane():
                    full = self.bias.claim(self.bias.tile.size)
                    self.maps["bias"].load(self.bias.tile, tile.row, block * keys, where, full)
                self.bias.advance()

    def _send_values(self) -> None:
        with code.when(self.behind.is_tile):
            self._send("v", self.v, self.behind.tile, self.block_behind, [])
        with code.otherwise():  # the first step multiplies whatever is there, and drops the result
            with launch.one_lane():
                self.v.claim(0)
            self.v.advance()

    def _send(self, name: str, end: End, tile: Tile, block: Expr, note: list[Expr]) -> None:
        attention, sequence, head = self.attention, tile.sequence, self.work.key_head(tile)
        first, pieces = block * self.config.keys, self.config.keys // self.piece
        if attention.page:
            last = ex.i32(attention.capacity) - 1
            row = kept(tirx.min(first + self.cta.lane % pieces * self.piece, last))
            page = kept(attention.nearest_page(sequence, row))
            pages = [launch.from_lane(page, piece) for piece in range(pieces)]
        with launch.one_lane():
            full = end.claim(end.tile.size, note)
            for piece in range(pieces):
                target, row = (
                    end.tile.row_range(piece * self.piece, self.piece),
                    first + piece * self.piece,
                )
                if attention.page:
                    self.maps[name].load(
                        target, row % attention.page, 0, tensors.at(pages[piece], head), full
                    )
                else:
                    self.maps[name].load(
                        target, sequence.first_key + row, 0, tensors.at(sequence.b, head), full
                    )
        end.advance()
