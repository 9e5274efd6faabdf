"""Reads a function of `tir_kernels` as attention."""

from tvm import tirx

from tirsched.schedules.core.labels import Label, verified_label
from tirsched.tir_kernels._attention.cache import CACHE_ATTENTION, cache_meaning
from tirsched.tir_kernels._attention.meaning import Attention
from tirsched.tir_kernels._attention.spec import ATTENTION, PAGED_ATTENTION
from tirsched.tir_kernels._spec import KERNELS


def match_attention(func: tirx.PrimFunc) -> tuple[Label, Attention] | None:
    """The public kernel that does the same work, and `func`'s meaning over its own tensors."""
    if label := verified_label(func, ATTENTION, PAGED_ATTENTION):
        return label, Attention.of(KERNELS[label.kernel].declared(label.arguments, func.params))
    if label := verified_label(func, CACHE_ATTENTION):
        role = label.arguments["role"]
        lengths = {"batch": None, "q_len": 1 if role == "decode" else None, "kv_len": None}
        options = {"causal": True, "packed": role != "decode", "lse": True}
        like = ATTENTION if role == "ragged" else PAGED_ATTENTION
        meaning = cache_meaning(role, list(func.params))
        return Label(like.name, label.arguments | lengths | options), meaning
    return None
