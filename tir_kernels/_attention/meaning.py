"""What attention's options mean: which keys a query sees, and with what scores."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.tir_kernels._attention.expressions import INDICES, from_text
from tirsched.tir_kernels._attention.keys import Row, Sequence
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._indexing import Index, at, f32, i32, i64
from tirsched.tir_kernels._options import Arguments
from tirsched.tir_kernels._tensors import Declared

# How far ahead of its index a query stands, given the keys less the queries.
POSITIONS: dict[str, Callable[[Expr], Index]] = {
    "bottom_right": lambda surplus: surplus,
    "top_left": lambda surplus: 0,
    "absolute": lambda surplus: tirx.max(surplus, -surplus),
}


# The letters for a mask's or a bias's axes: batch, head or key head, query and key, or 1 to
# broadcast. Then the axes that `True` stands for.
BROADCAST = ("b1", "hg1", "q1", "k1"), "11qk"


def broadcast_axes(arguments: Arguments) -> dict[str, str]:
    given = {name: arguments[name] for name in ("mask", "bias") if arguments[name]}
    return {name: BROADCAST[1] if value == 1 else str(value) for name, value in given.items()}


@dataclass(frozen=True, eq=False)
class Attention(Operands):
    causal: bool
    alignment: str  # where a query stands among the keys: a key of POSITIONS
    scale: float | Expr
    window: int  # 0 for none, as is the next
    softcap: float
    axes: dict[str, str]  # of the mask and the bias
    mods: dict[str, str]  # the texts of "score_mod" and "mask_mod"

    @staticmethod
    def of(declared: Declared) -> "Attention":
        given: dict[str, Any] = defaultdict(
            lambda: None, declared.arguments
        )  # not every kernel has each option
        return Attention(
            declared.tensors,
            split=int(given["split"] or 0),
            zeroed=given["packed"] == "zeros",
            causal=bool(given["causal"]),
            alignment=given["causal"] if given["causal"] in POSITIONS else "bottom_right",
            scale=float(given["scale"] or int(declared.tensors["q"].shape[-1]) ** -0.5),
            window=int(given["window"] or 0),
            softcap=float(given["softcap"] or 0),
            axes=broadcast_axes(given),
            mods={name: given[name] for name in ("score_mod", "mask_mod") if given[name]},
        )

    @property
    def capacity(self) -> Expr:
        """A mask or a bias may end inside a page."""
        for name, letters in self.axes.items():
            if letters.endswith("k"):
                return self[name].shape[-1]
        return self.keys.capacity

    def position(self, sequence: Sequence, i: Expr) -> Expr:
        return i + POSITIONS[self.alignment](sequence.keys - sequence.queries)

    def visible(self, sequence: Sequence, i: Expr) -> tuple[Expr, Expr]:
        """Query `i` sees the keys from the first value up to the second, which may be lower."""
        position = self.position(sequence, i)
        first = tirx.max(position - (self.window - 1), 0) if self.window else i32(0)
        ahead = 1 if self.causal else self.window
        return first, tirx.min(position + ahead, sequence.keys) if ahead else sequence.keys

    def term(self, pair: "Pair", key: Row, d: Expr) -> Expr:
        """Of the product of a query and a key."""
        sequence, head, i, _ = pair
        return f32(self.of_query("q", sequence, i, head, d)) * self.keys.value(key(d))

    def result(self, mean: Expr, head: Expr) -> Expr:
        scale = self.keys.scale("v", head // self.group)
        return mean if scale is None else mean * scale

    def score(self, product: Expr, pair: "Pair", guarded: bool = True) -> Expr:
        """What enters the softmax. Unless `guarded`, the caller keeps the loads within bounds."""
        own = self.keys.scale("k", pair[1] // self.group)
        score = product * (self.scale if own is None else own * self.scale)
        if self.softcap:
            score = self.softcap * tirx.tanh(score / self.softcap)
        if "bias" in self:
            score += f32(self._of_pair("bias", pair))
        return (
            self._mod("score_mod", pair, guarded, score=score)
            if "score_mod" in self.mods
            else score
        )

    def conditions(self, pair: "Pair", guarded: bool = True) -> list[Expr]:
        """What must hold of a visible key for the query to see it."""
        by_tensor = [self._of_pair("mask", pair)] if "mask" in self else []
        return by_tensor + (
            [self._mod("mask_mod", pair, guarded)] if "mask_mod" in self.mods else []
        )

    def _of_pair(self, name: str, pair: "Pair") -> ir.TensorLoad:
        sequence, head, i, j = pair
        values = {"1": 0, "b": sequence.b, "h": head, "g": head // self.group, "q": i, "k": j}
        return at(self[name], *(values[letter] for letter in self.axes[name]))

    def _mod(self, name: str, pair: "Pair", guarded: bool, **score: Expr) -> Expr:
        sequence, head, i, j = pair
        query = self.position(sequence, i) if "lengths" in self else i
        indices = dict(zip(INDICES, map(i64, (sequence.b, head, query, j)), strict=True))
        tensors = [tensor for key, tensor in self.tensors.items() if key.startswith("aux")]
        return from_text(name, self.mods[name], indices | score, tensors, guarded)


Pair = tuple[Sequence, Expr, Expr, Expr]  # with a head, a query and a key
