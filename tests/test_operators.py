"""The kernels as PyTorch and Relax operators."""

import inspect
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import tvm
from support import H100, both_devices, relax_main, relax_module, run_python
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from tvm import relax
from tvm.relax.frontend import nn

import tirsched
from tirsched import relax_ops, torch_ops
from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._toolchain import cuda_compiler
from tirsched._torch import eager
from tirsched._torch.entry import entry_point
from tirsched._torch.workspace import kept
from tirsched._workload import parse_workload
from tirsched.tir_kernels._operator import OPERATORS
from tirsched.tir_kernels._spec import KERNELS

HEADS = "heads=4,kv_heads=2,dim=16"
SCAN = "batch=2,heads=2,dim=8,state=64"
DELTA = "batch=2,heads=2,key_heads=1,dim=64"
CASES = {
    "gemv:m=3,n=9,k=16,layout=kn": {"layout": "kn"},
    "gemv_q4:n=9,k=128,group=64": {},
    "moe_gemv:experts=3,top_k=2,n=8,k=16,x_rows=2": {},
    "moe_gemv_q4:experts=3,top_k=2,n=8,k=32": {},
    "moe:tokens=3,experts=3,top_k=2,hidden=64,inner=64,weights=q4,group=64,bias=True": {},
    "moe_route:tokens=3,experts=6,top_k=2,bias=True,groups=2": {"top_k": 2, "groups": 2},
    "moe_route:tokens=3,experts=6,top_k=2": {"top_k": 2},
    "gemm:batch=2,m=9,n=8,k=16,dtype=bfloat16": {},
    "grouped_gemm:groups=2,m=3,n=8,k=16": {},
    "gemm_fp8:m=3,n=130,k=144": {},
    "grouped_gemm_fp8:groups=2,m=3,n=8,k=16,scales=row": {},
    "gemm_int4:m=3,n=8,k=128,dtype=float8_e4m3fn": {},
    f"attention:batch=2,q_len=5,kv_len=7,{HEADS},causal=top_left,mask=b1qk,bias=1g1k,lse=True": {
        "causal": True,
        "align": "top_left",
        "lse": True,
    },
    f"attention:batch=2,q_len=5,kv_len=7,{HEADS},packed=True,window=3": {"window": 3},
    f"paged_attention:batch=2,q_len=1,kv_len=32,{HEADS},split=128": {"split": 128},
    f"paged_attention:batch=2,q_len=2,kv_len=32,{HEADS},append=True": {},
    f"paged_attention:batch=2,q_len=2,kv_len=9,{HEADS},page=None": {"causal": True},
    f"paged_attention:batch=2,q_len=2,kv_len=32,{HEADS},append=True,cache_dtype=fp8": {},
    "latent_attention:batch=2,q_len=2,kv_len=32,heads=3,dim=128,page=16,lse=True": {"lse": True},
    f"ssd:{SCAN},seq=70,z=True,dt_bias=True,softplus=True,initial_states=True": {"softplus": True},
    f"ssd:{SCAN},seq=9,packed=True,xbc=True,final_states=True,z=True,z_row=24": {
        "final_states": True,
        "dim": 8,
        "state_size": 64,
    },
    f"ssd_step:{SCAN},d=full": {},
    f"ssd_step:{SCAN},slots=True": {},
    f"gated_delta:{DELTA},seq=9,packed=True,l2norm=True,final_states=True,v_dim=8": {
        "l2norm": True,
        "final_states": True,
    },
    f"gated_delta_step:{DELTA},slots=True,beta_dtype=fp32": {},
    f"ssd:{SCAN},seq=9,dt_bias=True,softplus=True,weight_dtype=(fp32,fp16,fp16)": {
        "softplus": True
    },
    f"ssd_step:{SCAN},dt_bias=True,weight_dtype=(fp32,fp16,fp32)": {},
    f"chunk_scan:{SCAN},seq=70,chunk=64,lengths=True": {},
}


def case(text, device):
    """The operator's name, its tensors by name, and what checks its outputs."""
    workload = parse_workload(text)
    checker = Checker(subject_for(workload, device))
    names = [{"xBC": "x", "steps": "dt"}.get(p.name, p.name[:]) for p in workload.func().params]
    copies = zip(names, (t.clone() for t in checker.inputs), strict=False)
    tensors = {name: tensor for name, tensor in copies if name != "workspace"}
    name = workload.kernel + "_append" * ("new_k" in tensors)

    def check(results):
        results = [results] if isinstance(results, torch.Tensor) else results

        def deliver(*all_tensors):
            for out, result in zip(all_tensors[len(checker.inputs) :], results, strict=False):
                assert (result.shape, result.dtype) == (out.shape, out.dtype)
                out.copy_(result)

        checker.check(deliver, rerun=False)

    return "attention" if name == "paged_attention" and "k" in tensors else name, tensors, check


def counting(name):
    """The operator, skipping Python's checks on the CPU too, and a spy on its checked calls."""
    calls = eager.Eager(OPERATORS[name], kept, checking=("cpu", "cuda"))
    checked = calls.checked_call = mock.Mock(wraps=calls.checked_call)
    return entry_point(OPERATORS[name], calls.known.get, checked), checked


def test_every_kernel_has_a_case():
    assert {text.partition(":")[0] for text in CASES} == set(KERNELS)
    assert set(KERNELS) <= set(OPERATORS) & set(tirsched.tir_kernels.__all__)


@both_devices
@pytest.mark.parametrize("text", CASES)
def test_torch_eager_and_compiled(text, device):
    name, tensors, check = case(text, device)
    repeated, checked = counting(name)
    for _ in range(2):
        check(repeated(**{n: t.clone() for n, t in tensors.items()}, **CASES[text]))
    assert checked.call_count == 1

    operator, copies = getattr(torch_ops, name), {n: t.clone() for n, t in tensors.items()}
    check(operator(**tensors, **CASES[text]))

    torch.compiler.reset()
    compiled = torch.compile(
        lambda given: operator(**given, **CASES[text]),
        fullgraph=True,
        backend="inductor" if device == "cuda" else "aot_eager",
    )
    check(compiled(copies))
    assert all(
        torch.equal(copies[n].view(torch.uint8), tensors[n].view(torch.uint8)) for n in copies
    )


@both_devices
@pytest.mark.parametrize("text", CASES)
def test_relax(text, device):
    name, tensors, check = case(text, device)
    types = [(t.shape, str(t.dtype).removeprefix("torch.")) for t in tensors.values()]

    def body(*inputs):
        return getattr(relax_ops, name)(**dict(zip(tensors, inputs, strict=True)), **CASES[text])

    mod = relax_module(body, *types)
    results = relax_main(mod, device)(*tensors.values())
    check(results)
    assert ": tirsched " in tirsched.report(mod, H100)
    if name.endswith(("_step", "_append")):  # the changed input comes last
        getattr(torch_ops, name)(**tensors)
        assert torch.equal(results[-1], tensors["state" if "state" in tensors else "pages"])


def test_nn_tensors_with_symbolic_lengths():
    class Layer(nn.Module):
        def forward(self, q: nn.Tensor, mask: nn.Tensor):
            return relax_ops.attention(q, q, q, mask=mask) + q

    spec = {
        "q": nn.spec.Tensor([1, "n", 2, 8], "float16"),
        "mask": nn.spec.Tensor([1, 1, "n", "n"], "bool"),
    }
    mod, _ = Layer().export_tvm({"forward": spec})
    call = relax_main(mod, "cpu", "forward")
    for length in (1, 40):
        q = torch.randn(1, length, 2, 8).half()
        assert torch.equal(call(q, torch.eye(length).bool()[None, None]), 2 * q)


def test_a_relax_operator_needs_a_function_to_go_into():
    x = relax.Var("x", relax.TensorType((1, 8), "float16"))
    with pytest.raises(ValueError, match="gemv must be called while a Relax function is built"):
        relax_ops.gemv(x, x)


X, W = torch.arange(16.0).half().view(2, 8), torch.eye(8).half()


@pytest.mark.parametrize(
    "x, w, message",
    [
        (X.float(), W.float(), "dtype must be one of float16, bfloat16, got 'float32'"),
        (X, W.bfloat16(), "w must be float16, got bfloat16"),
        (X, W[:, :4], r"w must have the shape \[8, 8\], got \[8, 4\]"),
        (X[0], W, r"x must have 2 dimensions, got \[8\]"),
        (X, None, "w must be a tensor, got NoneType"),
        (X, W.numpy(), "w must be a tensor, got ndarray"),
        (X, [[1.0]], "w must be a tensor, got list"),
        (X, W.to("meta"), "w must be on cpu as x is, got meta"),
        (X.to("meta"), W.to("meta").float(), "w must be float16, got float32"),
        (X, torch.nn.Parameter(W), "w must not require a gradient"),
    ],
)
def test_wrong_tensors_are_named(x, w, message):
    with pytest.raises(ValueError, match=message):
        torch_ops.gemv(x, w)


def test_lengths_that_disagree_are_named():
    q, k = torch.zeros(2, 3, 1, 8).half(), torch.zeros(2, 5, 1, 8).half()
    with pytest.raises(ValueError, match="v must have kv_len = 5 as k has, got 3"):
        torch_ops.attention(q, k, q)


@both_devices
def test_strides_alignment_and_parameters_are_handled(device):
    x, w = X.to(device), torch.nn.Parameter(W.to(device))
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(2, 8)
    with torch.no_grad():
        for variant in (x.T.contiguous().T, shifted):
            assert torch.equal(torch_ops.gemv(variant, w), x)
        assert torch_ops.gemv(x[:0], w).shape == (0, 8)


@both_devices
def test_a_fault_is_handled_after_a_good_call_with_the_same_shapes(device):
    def after_a_good_call(rows):
        x, w = X.repeat(rows, 1).to(device), W.to(device)
        for _ in range(2):
            assert torch.equal(torch_ops.gemv(x, w), x)
        return x, w

    x, w = after_a_good_call(2)
    assert torch.equal(torch_ops.gemv(x.T.contiguous().T, w), x)
    x, w = after_a_good_call(3)
    assert torch.equal(torch_ops.gemv(torch.cat([x[0, :1], x.flatten()])[1:].view_as(x), w), x)
    x, w = after_a_good_call(4)
    assert torch.equal(torch_ops.gemv(x.bfloat16(), w.bfloat16()), x.bfloat16())
    faults = {
        "w must be float16": w.float(),
        "w must be on": w.to("cpu" if device == "cuda" else "meta"),
        "w must be a tensor": w.shape,
        "w must not require": torch.nn.Parameter(w),
    }
    for rows, (message, wrong) in enumerate(faults.items(), 5):
        x, _ = after_a_good_call(rows)
        with pytest.raises(ValueError, match=message):
            torch_ops.gemv(x, wrong)


@both_devices
def test_a_call_does_not_take_the_settings_of_the_one_before(device):
    q = torch.randn(1, 4, 1, 16, generator=torch.manual_seed(0)).half().to(device)
    wanted = {scale: torch_ops.attention(q, q, q, scale=scale) for scale in (0.25, 0.03)}
    assert not torch.equal(*wanted.values())
    for scale in [*wanted] * 2:
        assert torch.equal(torch_ops.attention(q, q, q, scale=np.float64(scale)), wanted[scale])
    torch_ops.attention(q, q, q)
    with pytest.raises(TypeError, match="takes 3 positional arguments"):
        torch_ops.attention(q, q, q, q)
    with pytest.raises(TypeError, match="casual"):
        torch_ops.attention(q, q, q, casual=True)


@both_devices
def test_a_tensor_outside_the_key_is_still_checked(device):
    _, tensors, check = case(f"attention:batch=2,q_len=5,kv_len=7,{HEADS},causal=False", device)
    q, k, v = tensors.values()
    faults = {
        "v must have kv_len = 7": v[:, :6].contiguous(),
        "v must be float16": v.bfloat16(),
        "v must be a tensor": None,
        "v must not require": torch.nn.Parameter(v),
    }
    for message, wrong in faults.items():
        attention, checked = counting("attention")
        check(attention(q, k, v))
        with pytest.raises(ValueError, match=message):
            attention(q, k, wrong)
        check(attention(q, k, v.mT.contiguous().mT))
        assert checked.call_count == 3


@both_devices
def test_scans_that_share_only_the_shape_of_x(device):
    ssd, _ = counting("ssd")
    cases = [case(f"ssd:batch=1,seq=9,heads=2,dim=8,state={n}", device) for n in (64, 128)]
    for _, tensors, check in cases * 3:
        check(ssd(**tensors, dt_limit=[0, math.inf]))


def test_a_strided_state_is_refused_since_a_copy_would_lose_the_update():
    _, tensors, _ = case(f"ssd_step:{SCAN},d=full", "cpu")
    tensors["state"] = tensors["state"].mT.contiguous().mT
    with pytest.raises(ValueError, match="state is written to, so it must be contiguous"):
        torch_ops.ssd_step(**tensors)


def test_operators_show_their_signatures():
    for module in (torch_ops, relax_ops):
        assert set(module.__all__) == set(OPERATORS)
        assert all(getattr(module, name).__doc__ for name in OPERATORS)
        assert list(inspect.signature(module.gemv).parameters) == ["x", "w", "layout"]


SECOND_PROCESS = """
import sys, torch, tvm
from tirsched import torch_ops
if sys.argv[2] == "again":
    tvm.compile = None
w = torch.eye(8, device=sys.argv[1]).half()
for rows in (2, 5):
    assert torch.equal(torch_ops.gemv(w[:rows], w), w[:rows])
"""


@both_devices
def test_a_second_process_and_a_new_length_compile_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TIRSCHED_CACHE", str(tmp_path / "a cache"))
    for turn in ("first", "again"):
        run_python("-c", SECOND_PROCESS, device, turn)
    assert len(list((tmp_path / "a cache").glob("*.so"))) == 1


@both_devices
def test_a_truncated_file_is_built_again(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TIRSCHED_CACHE", str(tmp_path))
    run_python("-c", SECOND_PROCESS, device, "first")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:5000])
    for turn in ("first", "again"):
        run_python("-c", SECOND_PROCESS, device, turn)


def half_written(self, path):
    open(path, "wb").close()
    raise OSError("No space left on device")


@both_devices
@pytest.mark.parametrize(
    "columns, cause", [(3, "No space"), (4, "Not a directory"), (5, "C.. compiler")]
)
def test_a_call_works_without_the_cache_and_says_why(columns, cause, device, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(
        "TIRSCHED_CACHE", str(tmp_path / "file" / "in" if columns == 4 else tmp_path)
    )
    if columns == 3:
        monkeypatch.setattr(tvm.runtime.Module, "export_library", half_written)
    if columns == 5:
        monkeypatch.setattr(tvm.support.cc, "get_cc", lambda: None)
    with pytest.warns(UserWarning, match=f"kernels are not cached in .*{cause}"):
        assert torch.equal(
            torch_ops.gemv(X.to(device), W[:columns].to(device)).cpu(), X[:, :columns]
        )
    assert not [path for path in tmp_path.iterdir() if path.is_dir() or path.suffix == ".so"]


@pytest.mark.parametrize("name", ["TVM_CUDA_NVRTC_EXTRA_OPTS", "TVM_CUDA_PTXAS_REG_LEVEL"])
def test_the_cache_is_keyed_by_the_compilers_options(name, monkeypatch):
    before = cuda_compiler()
    monkeypatch.setenv(name, "1")
    assert cuda_compiler() != before


@both_devices
@pytest.mark.parametrize(
    "trace",
    [
        *(partial(make_fx, tracing_mode=mode) for mode in ("real", "fake", "symbolic")),
        partial(make_fx, pre_dispatch=True),
        lambda function: lambda *inputs: torch.jit.trace(function, inputs),
    ],
    ids=["real", "fake", "symbolic", "pre_dispatch", "jit"],
)
def test_a_traced_graph_holds_the_call_and_not_its_result(trace, device):
    def function(q):
        return torch_ops.attention(q, q, q) + 1

    first, second = torch.randn(2, 1, 4, 1, 16, device=device).half()
    wanted = [function(second) for _ in range(2)][-1]
    assert torch.equal(trace(function)(first)(second), wanted)


@both_devices
@pytest.mark.parametrize("text", CASES)
def test_fake_and_meta_tensors_give_the_real_shapes(text, device):
    name, tensors, _ = case(text, device)
    mode, operator = FakeTensorMode(), partial(getattr(torch_ops, name), **CASES[text])
    real = tree_leaves(operator(**tensors))
    for without_data in (mode.from_tensor, lambda tensor: tensor.to("meta")):
        given = {n: without_data(tensor) for n, tensor in tensors.items()}
        first = next(iter(given.values()))
        for got, wanted in zip(tree_leaves(operator(**given)), real, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            assert (type(got), got.device) == (type(first), first.device)


@both_devices
@pytest.mark.parametrize("text", [text for text in CASES if "append" in text or "_step" in text])
def test_a_changed_input_gets_a_new_version(text, device):
    name, tensors, _ = case(text, device)
    for _ in range(2):
        before = {n: tensor._version for n, tensor in tensors.items()}
        getattr(torch_ops, name)(**tensors)
        changed = [n for n, tensor in tensors.items() if tensor._version > before[n]]
        assert changed == ["state" if name.endswith("_step") else "pages"]


@pytest.mark.gpu
def test_the_current_stream_and_cuda_graphs():
    q, side = torch.randn(1, 300, 4, 64, device="cuda").half(), torch.cuda.Stream()
    wanted, late = torch_ops.attention(q, q, q), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        out = torch_ops.attention(*[late.copy_(q)] * 3)
    side.synchronize()
    assert torch.equal(out, wanted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch_ops.attention(late, late, late)
    late.copy_(-q), graph.replay()
    assert torch.equal(out, -wanted)
