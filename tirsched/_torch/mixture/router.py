"""The routing that gave a mixture its ids and gates, as the arguments of `moe_route`."""

import math
from typing import Any

from torch import fx

from tirsched._torch.mixture.nodes import (
    Mismatch,
    is_last,
    name_of,
    operands,
    plain,
    require,
    shape,
    top_of,
)
from tirsched.tir_kernels._moe.routing import LEAST_TOTAL


def routing_of(ids: fx.Node, gates: fx.Node, top_k: int) -> dict[str, Any]:
    """Raises `Mismatch`."""
    top = top_of(ids, 1)
    if top is None or top[1] != top_k:
        raise Mismatch
    ranked = top[0].all_input_nodes[0]
    require(len(shape(ranked)) == 2 and isinstance(shape(ranked)[1], int))
    gates, factors = _unscaled(gates, top_k)
    choice, grouping = _ungrouped(ranked)
    match operands(plain(gates), "_softmax.default"):
        case (best, axis, _) if is_last(axis, best) and shape(best)[-1] == top_k:
            require(top_of(best, 0) == top and not grouping)
            return {"logits": ranked, "score": "softmax"} | factors | {"renormalize": True}
    scores, bias = choice, None
    match operands(plain(choice), "add.Tensor"):
        case (unbiased, added) if shape(added) == shape(ranked)[1:] and not plain(choice).kwargs:
            scores, bias = unbiased, added
    match operands(plain(gates), "gather.default"):
        case (source, axis, places) if is_last(axis, source) and shape(source) == shape(ranked):
            require(top_of(places, 1) == top)
            if bias is None and plain(source) is not plain(scores):  # it ranks the logits
                require(plain(_logits(source)["logits"]) is plain(scores) and not grouping)
                scores = source
            require(plain(source) is plain(scores))
        case _:
            require(top_of(gates, 0) == top and bias is None)
    if grouping:
        by_two, fill = grouping.pop("by_two"), grouping.pop("fill")
        require(by_two == (bias is not None))
        # A bias can make a kept group's scores negative, and a dropped group's zeros would win.
        require(fill == -math.inf or (fill == 0 and bias is None))
    routing = _logits(scores) | {"bias": bias} | grouping | factors
    require(shape(routing["logits"]) == shape(ranked))
    return routing


def _logits(scores: fx.Node) -> dict[str, Any]:
    match operands(plain(scores), "_softmax.default", "sigmoid.default"):
        case (logits,):
            return {"logits": logits, "score": "sigmoid"}
        case (logits, axis, _) if is_last(axis, logits):
            return {"logits": logits, "score": "softmax"}
    raise Mismatch


def _unscaled(gates: fx.Node, top_k: int) -> tuple[fx.Node, dict[str, Any]]:
    scale = None
    match operands(plain(gates), "mul.Tensor"):
        case (unscaled, int(factor) | float(factor)) if 0 < factor < math.inf:
            gates, scale = unscaled, float(factor)
    match operands(plain(gates), "div.Tensor"):
        case (scores, total) if shape(total) == [shape(scores)[0], 1]:
            match operands(plain(total), "add.Tensor"):
                case (bare, float(least)) if 0 <= least <= LEAST_TOTAL and not plain(total).kwargs:
                    total = bare
            match operands(plain(total), "sum.dim_IntList"):
                case (summed, axis, *_) if is_last(axis, summed) and plain(summed) is plain(scores):
                    require(shape(summed)[1:] == shape(scores)[1:] == [top_k])
                    return scores, {"renormalize": True, "scale": scale}
    return gates, {"renormalize": False, "scale": scale}


def _ungrouped(ranked: fx.Node) -> tuple[fx.Node, dict[str, Any]]:
    """The values before all but the best groups' were struck out, and how that was done."""
    if name_of(plain(ranked)) != "where.self":
        return ranked, {}
    dropped, fill, choice = plain(ranked).args
    (tokens, experts), spread = shape(ranked), _only(_only(dropped, "bitwise_not"), "_to_copy")
    marks = _only(spread, "expand")
    require(shape(choice) == shape(dropped) == [tokens, experts] and len(shape(marks)) == 3)
    groups = shape(marks)[1]
    require(shape(marks) == [tokens, groups, 1] and isinstance(groups, int))
    match operands(plain(marks), "scatter.value"):
        case (zeros, axis, best, 1) if is_last(axis, zeros) and shape(zeros) == [tokens, groups]:
            top = top_of(best, 1)
            require(operands(plain(zeros), "full_like.default", "full.default")[1:] == (0,))
        case _:
            raise Mismatch
    if top is None or shape(top[0].args[0]) != [tokens, groups]:
        raise Mismatch
    members, by_two = _members(plain(top[0].args[0]))
    require(plain(members) is plain(choice) and shape(members)[:2] == [tokens, groups])
    kept = {"groups": groups, "top_groups": top[1]}
    return choice, kept | {"by_two": by_two, "fill": _only(fill, "scalar_tensor")}


def _members(ranks: fx.Node) -> tuple[fx.Node, bool]:
    """The groups' values, and whether a group ranks by its best two."""
    match operands(ranks, "amax.default"):
        case (members, axis, *_) if is_last(axis, members):
            return members, False
    match operands(ranks, "sum.dim_IntList"):
        case (best, axis, *_) if is_last(axis, best) and shape(best)[-1] == 2:
            if (top := top_of(best, 0)) and top[1] == 2:
                return top[0].all_input_nodes[0], True
    raise Mismatch


def _only(node: fx.Node, name: str) -> Any:
    """The first operand of the call that it must be."""
    require(found := operands(plain(node), f"{name}.default"))
    return found[0]
