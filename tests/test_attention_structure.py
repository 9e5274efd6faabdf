"""Attention that users write themselves: what the rule takes, and what it declines."""

from typing import TypeVar

import pytest
import torch
import tvm
from support import (
    A100,
    H100,
    assert_builds,
    both_devices,
    both_targets,
    builds_for_a_gpu,
    cpu_kernel,
    kernel_on,
    one_in,
    planned,
    random_arguments,
    relax_main,
    relax_module,
)
from tvm import relax, te, tirx, topi
from tvm.relax.transform.legalize_ops.nn import _te_attention
from tvm.script import tirx as T
from user_attention import FORMS, VARIANTS, Variant, Written

import tirsched
from tirsched import tir_kernels
from tirsched._logs.reader import lookup_in
from tirsched._plan import plan
from tirsched._tuning.tasks import parse_tunable, tasks_of
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.expr import rewrite
from tirsched.schedules.core.rule import choose

each_form = pytest.mark.parametrize("form", FORMS)
SCRIPT_NAMES = {"T": T, "TypeVar": TypeVar}
SMALL = Written(VARIANTS["causal"], q_len=70, kv_len=90)
LLAMA = Written(batch=4, q_len=4096, kv_len=4096, heads=32, group=4, dim=128)


@both_devices
@each_form
@pytest.mark.parametrize("name", one_in(3, VARIANTS))
def test_each_score_and_mask(name, form, device):
    sizes = {"q_len": 9, "kv_len": 520} if form == "split" else {}
    Written(VARIANTS[name], group=2, **sizes).check(device, form)


@both_devices
@pytest.mark.parametrize("gain", [1.0, 1.5])
def test_padding_by_arithmetic_keeps_the_scores(gain, device):
    """As ONNX's encoders have it. The larger gain takes the lowest float32 out of range."""
    padded = Variant(
        lambda f, s, b, h, i, j, keep: (s + (1.0 - f.real(keep[b, j])) * -3.4e38) * gain,
        tensors=lambda z: [(torch.arange(z.kv_len) < torch.tensor([[z.kv_len], [9]])).long()],
    )
    SMALL.but(variant=padded).check(device, "hopper")


@both_devices
@pytest.mark.parametrize(
    "style",
    ["after", "inverse", "no maximum", "base 2", "log", "epsilon", "floor", "guarded", "no NaN"],
)
def test_each_way_to_write_the_softmax(style, device):
    SMALL.but(variant=VARIANTS["rows without keys"], softmax=style).check(device, "hopper")


WAYS = {
    "by head": {"layouts": ("bhsd",) * 4, "heads": 4, "group": 2},
    "heads first": {"layouts": ("hbsd", "sbhd", "bsx", "shbd")},
    "merged heads": {"layouts": ("bsx",) * 4, "heads": 4, "group": 2, "dim": 40},
    "transposed": {"layouts": ("bhds", "bhds", "bdsh", "bhds")},
    "one key head": {"heads": 3, "group": 3, "batch": 1},
    "one query": {"q_len": 1, "kv_len": 530, "heads": 4, "group": 4, "variant": Variant()},
    "odd sizes": {"dim": 20, "v_dim": 12},
    "wider values": {"dim": 24, "v_dim": 72},
    "in 16 bits": {"work": "float16", "fill": -65504},
    "bfloat16": {"dtype": "bfloat16", "work": "bfloat16", "softmax": "after"},
    "float32 output": {"out": "float32", "kv_len": 530},
    "epilogue": {"epilogue": lambda f, y, d: f.tanh(y) * y + f.real(d), "kv_len": 530},
    "sinks": {"sinks": True, "variant": VARIANTS["rows without keys"], "kv_len": 530},
    "symbolic": {"symbolic": True, "layouts": ("bhsd", "bhsd", "bhds", "bsx")},
}


@both_devices
@each_form
@pytest.mark.parametrize("way", one_in(3, WAYS))
def test_each_layout_and_type(way, form, device):
    SMALL.but(**WAYS[way]).check(device, None if (way, form) == ("one query", "hopper") else form)


@both_devices
@each_form
@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.float32).min])
def test_a_row_of_finite_fills_is_the_mean_of_all_values(fill, form, device):
    written = Written(VARIANTS["rows without keys"], fill=fill, kv_len=200)
    operands, others = written.inputs()
    exact = written.reference(operands, others, torch.float64)
    torch.testing.assert_close(exact[1, 7], operands[2][1].double().mean(0))
    written.check(device, form)


@both_devices
@pytest.mark.parametrize("form", ["hopper", "ampere"])
@pytest.mark.parametrize("name", ["documents", "chunked", "capped window", "causal"])
def test_an_empty_tile_is_never_loaded(name, form, device):
    written = Written(VARIANTS[name], batch=1, heads=1, q_len=128, kv_len=400)
    operands, others = written.inputs()
    spoiled = [t.to(device, copy=True) for t in (*operands, *others)]
    spoiled[2][:, 192:] = torch.nan
    out = torch.empty_like(spoiled[0])
    kernel_on(device, written.func(), A100 if form == "ampere" else H100, FORMS[form])(
        *spoiled, out
    )
    written.assert_right(out, operands, others)


def assert_means_the_same(func, device, sizes=None, edit=lambda tensors: None):
    """As `func` itself on the CPU, with all of its 16-bit values in float32."""
    tensors = random_arguments(func, sizes, "cpu")
    edit(tensors)
    script = func.script().replace("float16", "float32")
    wide = [t.float() if t.dtype == torch.float16 else t.clone() for t in tensors]
    cpu_kernel(tvm.script.from_source(script, SCRIPT_NAMES))(*wide)
    (choice, *_), tensors = planned(func).choices, [t.to(device) for t in tensors]
    assert choice.branch.case.family == "Flash" and wide[-1].abs().max() > 0.01
    kernel_on(device, func)(*tensors)
    error = (tensors[-1].cpu() - wide[-1]).abs().max()
    assert error <= 2**-9 * wide[-1].abs().max()
    return choice.branch.case


@both_devices
@pytest.mark.parametrize(
    "causal, symbolic", [(None, False), ("TopLeft", False), ("BottomRight", True)]
)
def test_tvms_own_legalisation(causal, symbolic, device):
    n, m = (te.var(name, "int64") for name in "nm") if symbolic else (40, 72)
    q, k, v = (te.placeholder((2, rows, 3, 32), "float16") for rows in (n, m, m))
    bias = te.placeholder((2, 3, n, m), "float16")
    func = te.create_prim_func([q, k, v, bias, _te_attention(q, k, v, bias, None, causal)])
    case = assert_means_the_same(func, device, {"n": 40, "m": 72})
    assert not case.description.copies and case.problem.causal == bool(causal)


def fused(body, *types):
    """All of `body` as one function, by TVM's own legalisation and FuseTIR."""
    builder = relax.BlockBuilder()

    def define(name, work, attrs=None):
        inputs = [relax.Var(f"in{at}", relax.TensorType(*kind)) for at, kind in enumerate(types)]
        with builder.function(name, inputs, attrs, private=bool(attrs)):
            with builder.dataflow():
                out = builder.emit_output(work(*inputs))
            return builder.emit_func_output(out)

    inner = define("whole", body, {"Primitive": 1})
    define("main", lambda *inputs: relax.Call(inner, inputs))
    mod = relax.transform.FuseTIR()(relax.transform.LegalizeOps()(builder.get()))
    return mod["whole"].with_attr("global_symbol", "main")


@both_devices
def test_relax_fusion_of_a_packed_tensor_with_repeated_heads(device):
    op, (batch, length, dim) = relax.op, (2, 72, 32)

    def body(qkv, padding, fill, gate):
        heads = op.permute_dims(op.reshape(qkv, (batch, length, 8, dim)), [0, 2, 1, 3])
        q, k, v = (op.strided_slice(heads, [1], [a], [b]) for a, b in ((0, 4), (4, 6), (6, 8)))
        k, v = (op.repeat(one, 2, axis=1) for one in (k, v))
        scores = op.matmul(q * relax.const(0.5, "float16"), op.permute_dims(k, [0, 1, 3, 2]))
        scores = op.where(op.greater(padding, relax.const(0, "int32")), scores, fill)
        weights = op.astype(op.nn.softmax(op.astype(scores, "float32")), "float16")
        out = op.permute_dims(op.matmul(weights, v), [0, 2, 1, 3])
        return op.reshape(out, (batch, length, 4 * dim)) * op.sigmoid(gate)

    types = [((batch, length, 8 * dim), "float16"), ((batch, 1, 1, length), "int32")]
    func = fused(body, *types, ((), "float16"), ((batch, length, 4 * dim), "float16"))
    for fill in (-65504, 0.5):  # it is known only at run time

        def edit(tensors, fill=fill):
            tensors[1][1], tensors[2][...] = 0, fill

        case = assert_means_the_same(func, device, edit=edit)
    assert not case.description.copies
    assert (case.problem.batch, case.problem.heads, case.problem.kv_heads) == (2, 4, 2)


@both_devices
def test_a_sink_as_one_more_column_and_rotated_queries(device):
    q, k, v = (te.placeholder((3, 50, 32), "float16") for _ in "qkv")
    turn, sinks = te.placeholder((50, 32), "float16"), te.placeholder((3, 1, 1), "float16")
    turned = te.compute(q.shape, lambda h, i, d: q[h, i, d] + q[h, i, (d + 16) % 32] * turn[i, d])
    scores = topi.concatenate(
        [topi.nn.batch_matmul(turned, k), topi.broadcast_to(sinks, (3, 50, 1))], 2
    )
    weights = topi.strided_slice(topi.nn.softmax(scores), [0], [50], [1], axes=[2])
    out = topi.nn.batch_matmul(weights, v, transpose_b=False)
    case = assert_means_the_same(te.create_prim_func([q, k, v, turn, sinks, out]), device)
    assert list(case.description.copies) == ["q"]


@both_devices
def test_a_users_own_page_table_and_a_branch_that_keeps_nan_out(device):
    q, table = te.placeholder((2, 4, 32), "float16"), te.placeholder((2, 5), "int32")
    pages, lengths = te.placeholder((10, 2, 16, 32), "float16"), te.placeholder((2,), "int32")
    d, r = te.reduce_axis((0, 32)), te.reduce_axis((0, 80))

    def cached(side, b, j, column):
        return pages[table[b, j // 16], side, j % 16, column]

    dots = te.compute((2, 4, 80), lambda b, h, j: te.sum(q[b, h, d] * cached(0, b, j, d), d))
    masked = te.compute(
        dots.shape,
        lambda b, h, j: tirx.Select(j < lengths[b], dots[b, h, j], tirx.min_value("float16")),
    )
    weights, zero = topi.nn.softmax(masked), tirx.const(0, "float16")

    def mean(b, h, c):
        return te.sum(
            tirx.if_then_else(r < lengths[b], weights[b, h, r] * cached(1, b, r, c), zero), r
        )

    def edit(tensors):
        tensors[2][:], tensors[3][:] = torch.arange(10).flip(0).view(2, 5), torch.tensor([80, 21])
        tensors[1][3, :, 5:], tensors[1][:3] = torch.nan, torch.nan

    func = te.create_prim_func([q, pages, table, lengths, te.compute(q.shape, mean)])
    assert_means_the_same(func, device, edit=edit)


@both_devices
def test_one_head_with_int32_lengths_and_a_scale_at_run_time(device):
    n, m = te.var("n"), te.var("m")
    q, k, v = (te.placeholder((rows, 32), "float16") for rows in (n, m, m))
    scale, d, r = te.placeholder((1,), "float16"), te.reduce_axis((0, 32)), te.reduce_axis((0, m))
    dots = te.compute((n, m), lambda i, j: te.sum(q[i, d] * scale[0] * k[j, d], d))
    fill = tirx.min_value("float16")
    weights = topi.nn.softmax(
        te.compute((n, m), lambda i, j: tirx.Select(j > i + m - n, fill, dots[i, j]))
    )
    out = te.compute(q.shape, lambda i, c: te.sum(weights[i, r] * v[r, c], r))
    assert_means_the_same(te.create_prim_func([q, k, v, scale, out]), device, {"n": 90, "m": 70})


@both_devices
def test_through_the_pipeline_and_the_tuner(device):
    written = SMALL.but(variant=VARIANTS["alibi"], work="float16", fill=-65504, group=2)
    (operands, others), func = written.inputs(), written.func("int64").without_attr("global_symbol")

    def body(*inputs):
        callee = relax.BlockBuilder.current().add_func(func, "own")
        return relax.op.negative(relax.call_tir(callee, inputs, inputs[0].ty))

    mod = relax_module(body, *((t.shape, str(t.dtype)[6:]) for t in (*operands, *others)))
    (task,) = tasks_of(parse_tunable(mod), H100)
    assert "tirsched Flash" in tirsched.report(mod, H100) and task.shortlist()
    if device == "cuda":
        out = relax_main(mod, device)(*(t.cuda() for t in (*operands, *others)))
        written.assert_right(-out, operands, others)
    else:
        assert builds_for_a_gpu(mod)


@T.prim_func(s_tir=True)
def by_hand(
    q: T.Buffer((3, 80, 32), "float16"),
    k: T.Buffer((3, 80, 32), "float16"),
    v: T.Buffer((3, 80, 32), "float16"),
    out: T.Buffer((3, 80, 32), "float16"),
):
    for head in range(3):
        with T.sblock("head"):
            h = T.axis.spatial(3, head)
            s = T.sblock_alloc_buffer((80, 80), "float32")
            total = T.sblock_alloc_buffer((80,), "float32")
            sums = T.sblock_alloc_buffer((80, 32), "float32")
            for a, b, c in T.grid(80, 80, 32):
                with T.sblock("scores"):
                    i, j, d = T.axis.remap("SSR", [a, b, c])
                    with T.init():
                        s[i, j] = T.float32(0)
                    s[i, j] += T.float32(k[h, j, d]) * T.float32(q[h, i, d])
            for a, b in T.grid(80, 80):
                with T.sblock("weights"):
                    i, j = T.axis.remap("SS", [a, b])
                    if j > i:
                        s[i, j] = T.float32(0)
                    else:
                        s[i, j] = T.exp(s[i, j] / T.sqrt(T.float32(2)))
            for a, b in T.grid(80, 80):
                with T.sblock("total"):
                    i, j = T.axis.remap("SR", [a, b])
                    with T.init():
                        total[i] = T.float32(0)
                    total[i] += s[i, j]
            for a, c, b in T.grid(80, 32, 80):
                with T.sblock("sums"):
                    i, d, j = T.axis.remap("SSR", [a, c, b])
                    with T.init():
                        sums[i, d] = T.float32(0)
                    sums[i, d] += s[i, j] * T.float32(v[h, j, d])
            for a, c in T.grid(80, 32):
                with T.sblock("out"):
                    i, d = T.axis.remap("SS", [a, c])
                    out[h, i, d] = T.Cast("float16", sums[i, d] / total[i])


@both_devices
def test_tvmscript_that_works_in_place_within_a_loop_over_heads(device):
    assert assert_means_the_same(by_hand.with_attr("global_symbol", "main"), device).problem.causal


@both_devices
@pytest.mark.parametrize("labelled", [True, False])
def test_our_own_kernel_printed_with_another_scale(labelled, device):
    sizes = {
        "batch": 2,
        "q_len": 70,
        "kv_len": 90,
        "heads": 2,
        "dim": 64,
        "causal": True,
        "window": 30,
    }
    text = tir_kernels.attention(**sizes, bias=True).script()
    assert text.count("0.125") == 1
    edited = tvm.script.from_source(text.replace("0.125", "0.75"), SCRIPT_NAMES)
    edited = edited if labelled else edited.without_attr("tirsched.kernel")
    built = tir_kernels.attention(**sizes, bias=True, scale=0.75)
    *inputs, out = random_arguments(built, {"workspace_size": 4096}, device)
    kernel_on(device, edited)(*inputs, out)
    kernel_on(device, built)(*inputs, expected := torch.empty_like(out))
    assert torch.equal(out, expected)


def look_alike(weigh=topi.nn.softmax, dtype="float16", dim=32, also=lambda scores, weights: []):
    q, k, v = (te.placeholder((2, 64, dim), dtype) for _ in "qkv")
    weights = weigh(scores := topi.nn.batch_matmul(q, k))
    out = topi.nn.batch_matmul(weights, v, transpose_b=False)
    return te.create_prim_func([q, k, v, *also(scores, weights), out])


def over(numerators, summed, power=1):
    totals = topi.sum(summed, -1, keepdims=True)
    return numerators / (totals if power == 1 else totals * totals)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"weigh": lambda s: topi.nn.softmax(s, 1)}, "softmax runs along another axis"),
        ({"weigh": lambda s: topi.nn.softmax(s, 0)}, "softmax runs along another axis"),
        ({"also": lambda s, w: [s]}, "scores or weights are also an output"),
        ({"also": lambda s, w: [w]}, "scores or weights are also an output"),
        (
            {"weigh": lambda s: topi.trilu(topi.nn.softmax(s), tirx.const(0), False)},
            "changed after the softmax",
        ),
        ({"weigh": lambda s: topi.sqrt(topi.nn.softmax(s))}, "not the exponentials"),
        ({"weigh": lambda s: over(topi.exp(s), topi.exp(s + s))}, "changed after the softmax"),
        ({"weigh": lambda s: over(topi.exp(s), topi.exp(s), 2)}, "not divided by their own total"),
        ({"weigh": lambda s: over(topi.exp(s - topi.max(s, -1, True)), topi.exp(s))}, "own total"),
        ({"weigh": lambda s: topi.exp(s - topi.max(s, -1, True))}, "own total"),
        ({"weigh": lambda s: topi.nn.softmax(s + topi.transpose(s, (0, 2, 1)))}, "other queries"),
        ({"dtype": "float32"}, "not all float16"),
        ({"dim": 264}, "larger than 256"),
    ],
)
def test_what_only_looks_like_attention_is_declined(options, reason):
    reasons = []
    assert not choose(rules_with(), look_alike(**options), H100, reasons)
    assert reason in reasons[0]


def test_an_edit_outside_the_score_is_declined():
    func = tir_kernels.attention(batch=1, q_len=8, kv_len=8, heads=1, dim=32)
    edited, reasons = rewrite(func, tirx.Max, lambda node: tirx.Min(node.a, node.b)), []
    assert not choose(rules_with(), edited, H100, reasons) and "no longer" in reasons[0]


@pytest.mark.parametrize("name", ["causal", "alibi", "documents", "window"])
def test_the_plain_attentions_record_serves_a_variant(name):
    ours = tir_kernels.attention(
        batch=4, q_len=4096, kv_len=4096, heads=32, kv_heads=8, dim=128, causal=True
    )
    variant = VARIANTS[name]
    if name == "documents":
        variant = Variant(
            mask=variant.mask, tensors=lambda z: [torch.zeros(4, 4096, dtype=torch.int32)]
        )
    (plain,), (own,) = (
        plan(f, H100, lookup_in(None)).choices for f in (ours, LLAMA.but(variant=variant).func())
    )
    assert own.source == plain.source != "default"
    assert name != "causal" or (own.config, own.branch.case.problem) == (
        plain.config,
        plain.branch.case.problem,
    )


@both_targets
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (at % 3 > 0)) for at, n in enumerate(VARIANTS, 1)],
)
def test_no_variants_default_spills(name, target):
    assert_builds(
        planned(LLAMA.but(batch=2, q_len=2048, kv_len=2048, variant=VARIANTS[name]).func(), target)
    )
