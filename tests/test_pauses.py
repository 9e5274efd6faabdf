"""A decoder's layer: its launches, and the weights that are fetched while a token attends."""

import pytest
from support import (
    A100,
    H100,
    both_devices,
    guarded,
    kernel_on,
    planned,
    random_arguments,
)
from test_apply_rules import chosen, fused
from test_kv_cache import DIM, HEADS, KV_HEADS
from tvm import relax, te
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache

import tirsched
from tirsched._measure.checker import allowed_error, largest_error
from tirsched._pipeline import into_kernels
from tirsched._report import kernels_of
from tirsched.schedules.analysis.product.description import AFTER_PAUSE
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.rule import CHOSEN
from tirsched.schedules.products.gemv.problem import Diagonal, Lanes


@both_devices
@pytest.mark.parametrize("config", [Diagonal(16, 4, 1, 64), Lanes(1, 32, 1, 1, 1)])
def test_a_gemv_that_prefetches_through_a_pause(config, device):
    x, w = (te.placeholder(shape, "float16") for shape in ((1, 64), (2100, 64)))
    theirs, k = te.placeholder((3, 333, 72), "float16", "theirs"), te.reduce_axis((0, 64))
    out = te.compute((1, 2100), lambda i, j: te.sum(x[i, k] * w[j, k], k))
    func = te.create_prim_func([x, w, theirs, out]).with_attr(AFTER_PAUSE, [[2, 500, 499]])
    assert "theirs" in {t.name for t in ex.buffers_of(planned(func, H100, config).scheduled.body)}
    x, w, _, out = tensors = random_arguments(func, device=device)
    guarded(kernel_on(device, func, H100, config))(*tensors)
    exact = x.double() @ w.double().T
    assert largest_error(out, exact) <= allowed_error(x @ w.T, exact)


class Layer(nn.Module):
    """As MLC-LLM writes one."""

    def __init__(self):
        self.norms = nn.ModuleList([nn.RMSNorm(256, -1, bias=False) for _ in range(2)])
        self.qkv = nn.Linear(256, (HEADS + 2 * KV_HEADS) * DIM, bias=False)
        self.out = nn.Linear(HEADS * DIM, 256, bias=False)
        self.gate_up, self.down = nn.Linear(256, 1024, bias=False), nn.Linear(512, 256, bias=False)

    def decode(self, x: nn.Tensor, cache: PagedKVCache):
        qkv = self.qkv(self.norms[0](x)).reshape(1, 1, HEADS + 2 * KV_HEADS, DIM)
        attended = cache.attention_with_fused_qkv(0, qkv, HEADS, 0.3)
        x += self.out(attended.reshape(1, 1, HEADS * DIM))
        gate, up = nn.split(self.gate_up(self.norms[1](x)), 2, -1)
        return x + self.down(nn.silu(gate) * up)


def exported(layer, **modes):
    spec = {"x": nn.spec.Tensor([1, 1, 256], "float16"), "cache": nn.spec.Object(PagedKVCache)}
    layer.to("float16")
    return layer.export_tvm({"decode": spec | {"$": {"effect_mode": "none", **modes}}})[0]


@pytest.mark.parametrize("own_pipeline", [False, True])
def test_a_layer_has_four_kernels_beside_the_caches(own_pipeline):
    mod = exported(Layer())
    if own_pipeline:
        mod = tirsched.apply_rules(H100)(fused(relax.transform.FuseTransposeMatmul()(mod), H100))
        funcs = [func for func in mod.functions.values() if CHOSEN in func.attrs]
        assert chosen(mod) == ["gemv"] * 4
    else:
        funcs = kernels_of(mod, H100).values()
    assert sorted(AFTER_PAUSE in func.attrs for func in funcs) == [False, False, False, True]


def marked_calls(mod):
    """The runs of rows that each prefetches, with the arguments that hold them."""
    bindings = [binding for block in mod["decode"].body.blocks for binding in block.bindings]
    values = {binding.var: binding.value for binding in bindings}

    def origin(value):
        """A parameter, or an item of one."""
        while value in values or hasattr(value, "args"):
            value = values[value] if value in values else value.args[0]
        return value

    for call in (value for value in values.values() if len(getattr(value, "args", ())) > 1):
        runs = mod[call.args[0]].attrs.get(AFTER_PAUSE) if call.args[0] in mod.functions else None
        if runs is not None:
            given = [*map(origin, call.args[1].fields)]
            yield [(given[int(at)], int(first), int(count)) for at, first, count in runs]


@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_the_output_projection_fetches_both_halves_of_the_gate(mode):
    mod = into_kernels(H100)(exported(Layer(), param_mode=mode))
    relax.analysis.well_formed(mod)
    (runs,) = marked_calls(mod)
    assert [(first, count) for _, first, count in runs] == [(0, 512), (512, 512)]
    for weight, *_ in runs:
        assert weight.index == 4 if mode == "packed" else weight.same_as(mod["decode"].params[6])


def test_weights_that_are_worked_out_later_are_not_fetched():
    class Merged(Layer):
        def decode(self, x: nn.Tensor, cache: PagedKVCache):
            qkv = self.qkv(x).reshape(1, 1, HEADS + 2 * KV_HEADS, DIM)
            attended = cache.attention_with_fused_qkv(0, qkv, HEADS, 0.3)
            x += self.out(attended.reshape(1, 1, HEADS * DIM))
            return nn.matmul(
                x, nn.permute_dims(weight := self.gate_up.weight * x.reshape(1, 256))
            ), weight

    mod = into_kernels(H100)(exported(Merged()))
    relax.analysis.well_formed(mod)
    assert [*marked_calls(mod)] == [[]]


def test_nothing_is_marked_for_ampere():
    assert not [*marked_calls(into_kernels(A100)(exported(Layer())))]
