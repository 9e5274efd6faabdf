"""From a router's logits to each token's experts, and their gates."""

from collections.abc import Iterator
from typing import Annotated

from tvm import tirx
from tvm.tirx import Buffer, Expr, Stmt

from tirsched.tir_kernels._indexing import at, f32, i32
from tirsched.tir_kernels._loops import assign, each, function, in_order, scratch, when
from tirsched.tir_kernels._operator import Request, Tensor, operator, request
from tirsched.tir_kernels._options import (
    HALF_DTYPES,
    Arguments,
    Choice,
    Length,
    Positive,
    Size,
    multiple,
    size,
)
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

Tokens = Annotated[int | None, Length("rows of the input")]
Experts = Annotated[int, Size("experts to choose from", 512)]
TopK = Annotated[int, Size("experts for each token", 32)]
Logits = Annotated[str, Choice("the type of the logits", (*HALF_DTYPES, "float32"))]
TAKEN = -(2**31)  # below every key
LEAST_TOTAL = 1e-20  # added to the sigmoids' sum, as in DeepSeek-V3


def moe_route(
    *,
    tokens: Tokens,
    experts: Experts,
    top_k: TopK,
    dtype: Logits = "float32",
    score: Annotated[str, Choice("of a logit", ("softmax", "sigmoid"))] = "softmax",
    renormalize: Annotated[bool, Choice("a token's gates sum to 1")] = True,
    bias: Annotated[bool, Choice("`bias[experts]` joins the scores, for the choice alone")] = False,
    groups: Annotated[int, Size("equal groups of neighbouring experts", 32)] = 1,
    top_groups: Annotated[int, Size("groups that a token chooses from", 32)] = 1,
    scale: Annotated[float | None, Positive("multiplies the gates at the end")] = None,
) -> tirx.PrimFunc:
    """`(logits[T,E], bias[E]?, out[T,K], gates[T,K])`. `out` has the ids, the best first.

    Ties go to the lowest index, and NaN ranks highest. A group ranks by its best score, or with a
    bias by the sum of its best two.
    """
    return MOE_ROUTE.make(**locals())


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    yield Parameter("logits", "tokens experts")
    if arguments["bias"]:
        yield Parameter("bias", "experts", "float32")
    yield Parameter("out", "tokens top_k", "int32")
    yield Parameter("gates", "tokens top_k", "float32")


def _check(arguments: Arguments) -> None:
    experts, groups, kept = (arguments[name] for name in ("experts", "groups", "top_groups"))
    multiple("experts", experts, groups, "groups")
    size("top_groups", kept, groups)
    size("top_k", arguments["top_k"], experts // groups * kept)


def key_of(value: Expr) -> Expr:
    """An integer that ranks as the float32 does. Both zeros have the same, as have all NaN."""
    bits = tirx.reinterpret("int32", value)
    magnitude = bits & 0x7FFFFFFF
    return tirx.Select(
        magnitude > 0x7F800000, 0x7FFFFFFF, tirx.Select(bits < 0, -magnitude, magnitude)
    )


def score_of(arguments: Arguments, logit: Expr, largest: Expr) -> Expr:
    """A softmax's is still to be divided by the sum. Without a score, it is the logit."""
    scores = {"softmax": tirx.exp(logit - largest), "sigmoid": tirx.sigmoid(logit)}
    return scores.get(arguments["score"], logit)


def ranks_by_two(arguments: Arguments) -> bool:
    return bool(arguments["bias"] and arguments["experts"] > arguments["groups"])


def routing_loops(arguments: Arguments, tensors: dict[str, Buffer]) -> tirx.PrimFunc:
    experts, groups, top_k = (arguments[name] for name in ("experts", "groups", "top_k"))
    members, softmax = experts // groups, arguments["score"] == "softmax"
    values, sums = scratch("values", experts), scratch("sums", 3)
    keys, ranks, places = (
        scratch(name, count, "int32")
        for name, count in (("keys", experts), ("ranks", groups), ("places", 2))
    )
    largest, total, best, dropped = sums[0], sums[1], places[0], places[1]

    def find(among: Buffer, first: Expr | int, count: int) -> Stmt:
        def compare(i: Expr) -> Stmt:
            return when(among[first + i] > among[best], assign(best, first + i))

        return in_order(assign(best, i32(first)), each("i", count, compare))

    def rank(g: Expr) -> Stmt:
        steps = [find(keys, g * members, members), assign(sums[2], values[best])]
        if ranks_by_two(arguments):
            steps += [
                assign(dropped, best),
                assign(keys[dropped], i32(TAKEN)),
                find(keys, g * members, members),
                assign(sums[2], sums[2] + values[best]),
                assign(keys[dropped], key_of(values[dropped])),
            ]
        return in_order(*steps, assign(ranks[g], key_of(sums[2])))

    def token(t: Expr) -> Stmt:
        def logit(e: Expr) -> Expr:
            return f32(at(tensors["logits"], t, e))

        def normalise(count: int, chosen: bool) -> Stmt:
            def own(i: Expr) -> Expr:
                return logit(at(tensors["out"], t, i) if chosen else i)

            return in_order(
                assign(largest, own(i32(0))),
                each("i", count, lambda i: assign(largest, tirx.max(largest, own(i)))),
                assign(total, tirx.const(0 if softmax else LEAST_TOTAL, "float32")),
                each(
                    "i",
                    count,
                    lambda i: assign(total, total + score_of(arguments, own(i), largest)),
                ),
            )

        def score(e: Expr, divided: bool) -> Expr:
            return score_of(arguments, logit(e), largest) / (total if divided else 1.0)

        def value(e: Expr) -> Stmt:
            own = score(e, softmax) + at(tensors["bias"], e) if arguments["bias"] else logit(e)
            return in_order(assign(values[e], own), assign(keys[e], key_of(values[e])))

        def choose(slot: Expr) -> Stmt:
            store = assign(at(tensors["out"], t, slot), best)
            return in_order(find(keys, 0, experts), store, assign(keys[best], i32(TAKEN)))

        def gate(slot: Expr) -> Stmt:
            own = score(at(tensors["out"], t, slot), softmax or arguments["renormalize"])
            scaled = (own * float(arguments["scale"] or 1)).astype(str(tensors["gates"].dtype))
            return assign(at(tensors["gates"], t, slot), scaled)

        keep = in_order(find(ranks, 0, groups), assign(ranks[best], i32(TAKEN)))
        return in_order(
            normalise(experts, chosen=False),
            each("e", experts, value),
            each("g", groups, rank),
            each("g", arguments["top_groups"], lambda _: keep),
            each(
                "e",
                experts,
                lambda e: when(ranks[e // members] > TAKEN, assign(keys[e], i32(TAKEN))),
            ),
            each("slot", top_k, choose),
            *[normalise(top_k, chosen=True)] * arguments["renormalize"],
            each("slot", top_k, gate),
        )

    body = each("t", tensors["logits"].shape[0], token)
    return function(list(tensors.values()), [values, sums, keys, ranks, places], body)


def _loops(declared: Declared) -> tirx.PrimFunc:
    return routing_loops(declared.arguments, declared.tensors)


MOE_ROUTE = Spec(moe_route, _parameters, _loops, _check, labelled=True)


@operator(MOE_ROUTE)
def moe_route_operator(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float | None = None,
) -> Request:
    """`(ids[T,K], gates[T,K])` for `moe`, from `logits[T,E]`. Ties go to the lowest index."""
    return request(MOE_ROUTE, locals(), top_k=top_k)
