"""The attention rule."""

import dataclasses

from tvm import tirx

from tirsched.schedules.analysis.attention import match_attention
from tirsched.schedules.attention.case import TYPICAL, AttentionCase
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.rule import TemplateRule
from tirsched.tir_kernels._attention.meaning import Attention
from tirsched.tir_kernels._attention.workspace import FEW_QUERIES, fixed_words


def _with_workspace(meaning: Attention) -> Attention:
    """TVM's cache fixes the signatures, so its functions allocate their own."""
    workspace = blocks.buffer("workspace", [fixed_words(meaning.dim)], "float32")
    return dataclasses.replace(meaning, tensors=meaning.tensors | {"workspace": workspace})


class Flash(TemplateRule):
    """`tir_kernels.attention`, `paged_attention`, and their forms for TVM's cache."""

    only_rule_for = ("attention", "paged_attention", "cache_attention")

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        matched = match_attention(func)
        if matched is None:
            raise Declined
        label, meaning = matched
        arguments, allocates = label.arguments, "workspace" not in meaning
        batch, kv_len = (None if meaning.split else arguments[n] for n in ("batch", "kv_len"))
        tokens, capacity = meaning.tokens, meaning.capacity
        if arguments["q_len"] is not None:
            lengths = [(True, arguments["q_len"])]
        else:
            bounds = sorted({max(16 // meaning.group, least) for least in (1, 8, FEW_QUERIES)})
            lengths = [(tokens <= meaning.batch * bound, bound) for bound in bounds]
            lengths.append((True, TYPICAL.q_len))
        aligned = capacity > 0
        if meaning.axes.get("bias", "").endswith("qk"):
            aligned = tirx.all(aligned, capacity % 8 < 1)
        branches = []
        for bound, q_len in lengths:
            if ex.static(capacity) is not None:
                options = [(True, True)]
            else:  # few queries go without TMA anyway, so they get one kernel for any length
                options = [(aligned, True)] * (q_len > FEW_QUERIES) + [(True, False)]
                options = options[-1:] if not gpu.hopper and "bias" not in meaning else options
            for condition, holds in options:
                own = _with_workspace(meaning) if allocates else meaning
                case = AttentionCase(label, own, batch, q_len, kv_len, allocates, holds, gpu)
                wanted = ex.all_of([tokens > 0, bound, condition])
                branches.append(Branch(ex.simplify(wanted), case))
        return branches
