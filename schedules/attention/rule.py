"""The attention rule."""

from tvm import tirx

from tirsched.schedules.analysis.attention.match import match_attention
from tirsched.schedules.attention import cluster
from tirsched.schedules.attention.case import TYPICAL, AttentionCase
from tirsched.schedules.attention.latent.case import LatentCase
from tirsched.schedules.attention.merge import MergeCase
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import verified_label
from tirsched.schedules.core.rule import TemplateRule
from tirsched.tir_kernels._attention.keys import LatentPages
from tirsched.tir_kernels._attention.merge import MERGE_STATES
from tirsched.tir_kernels._attention.workspace import FEW_QUERIES

# Decoding over a symbolic length has a second kernel for few sequences and keys, made for these:
_FEW_TILES, _SHORT_CONTEXT = 16, 2048


class Flash(TemplateRule):
    """Attention: a user's own, that of `tir_kernels`, and its forms for TVM's cache."""

    only_rule_for = (
        "attention",
        "paged_attention",
        "latent_attention",
        "cache_attention",
        "merge_states",
    )

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        if verified_label(func, MERGE_STATES):
            return [Branch(func.params[0].shape[0] > 0, MergeCase(list(func.params), gpu))]
        description = match_attention(func)
        meaning, arguments, matrix = (
            description.operands,
            description.arguments,
            description.variant.score.matrix,
        )
        batch, kv_len = (None if meaning.split else arguments[n] for n in ("batch", "kv_len"))
        tokens, capacity = meaning.tokens, meaning.capacity
        if arguments["q_len"] is not None:
            lengths = [(True, arguments["q_len"])]
        else:
            bounds = sorted({max(16 // meaning.group, least) for least in (1, 8, FEW_QUERIES)})
            lengths = [(tokens <= meaning.batch * bound, bound) for bound in bounds]
            lengths.append((True, TYPICAL.q_len))
        # Where the queries are the keys, a call without keys launches nothing anyway.
        aligned = ex.all_of([] if ex.same(capacity, meaning.q_len) else [capacity > 0])
        if matrix is not None and ex.static(matrix.source.shape[-1]) is None:
            aligned = tirx.all(
                aligned, matrix.source.shape[-1] % 8 < 1, matrix.source.shape[-1] > 0
            )
        branches, latent = [], isinstance(meaning.keys, LatentPages)
        decodes = arguments["q_len"] == 1 and not (latent or meaning.packed or meaning.split)
        most = max(_FEW_TILES // meaning.keys.heads, 1)
        if gpu.hopper and decodes and kv_len is None and (batch or 1) <= most:
            few = [tokens > 0, meaning.batch <= most, capacity <= cluster.MOST_KEYS]
            case = AttentionCase(description, batch or most, 1, _SHORT_CONTEXT, False, gpu)
            branches.append(Branch(ex.simplify(ex.all_of(few)), case))
        for bound, q_len in lengths:
            if ex.static(ex.simplify(aligned)):
                options = [(True, True)]
            else:  # few queries go without TMA anyway, so they get one kernel for any length
                options = [(aligned, True)] * (q_len > FEW_QUERIES or latent) + [(True, False)]
                options = options[-1:] if not gpu.hopper and matrix is None else options
            for condition, holds in options:
                case = (LatentCase if latent else AttentionCase)(
                    description, batch, q_len, kv_len, holds, gpu
                )
                wanted = ex.all_of([tokens > 0, bound, condition])
                branches.append(Branch(ex.simplify(wanted), case))
        return branches
