"""Every symbolic size may be 0, and rows that no sequence owns are zeros."""

import pytest
import torch
from support import Trial, both_devices, cpu_kernel, kernel_on, relax_main, relax_module
from tvm import tirx

from tirsched import relax_ops, schedules, tir_kernels, torch_ops
from tirsched._torch.eager import compact_strides
from tirsched._workload import parse_workload
from tirsched.schedules.core import expr as ex

ATTENTION = "batch=None,q_len=None,kv_len=None,heads=2,dim=16,lse=1"
SCAN = "batch=None,heads=2,dim=8,state=64"


def zeros(shape, **options):
    return torch.empty_strided(shape, compact_strides(shape), **options).zero_()


@pytest.mark.parametrize("device", ["llvm", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "text",
    [
        "gemm:m=None,batch=None,n=16,k=16",
        "grouped_gemm:groups=2,m=None,n=16,k=16",
        pytest.param("gemm_fp8:m=None,n=16,k=16", marks=pytest.mark.slow),
        pytest.param("gemm_int4:m=None,n=16,k=128", marks=pytest.mark.slow),
        pytest.param(f"attention:{ATTENTION},mask=b1qk,bias=1", marks=pytest.mark.slow),
        f"attention:{ATTENTION},packed=zeros",
        f"paged_attention:{ATTENTION},split=128",
        pytest.param(f"paged_attention:{ATTENTION},page=None,append=1", marks=pytest.mark.slow),
        f"ssd:{SCAN},seq=None,final_states=1",
        f"ssd:{SCAN},seq=None,final_states=1,packed=zeros",
        f"chunk_scan:{SCAN},seq=None,chunk=64",
        f"ssd_step:{SCAN}",
        "gated_delta:batch=None,seq=None,heads=1,key_heads=1,dim=64,v_dim=8,final_states=1",
        "gated_delta_step:batch=None,heads=1,key_heads=1,dim=64,v_dim=8,slots=1",
        pytest.param("moe:tokens=None,experts=2,top_k=2,hidden=8,inner=8", marks=pytest.mark.slow),
        "moe_route:tokens=None,experts=2,top_k=1",
    ],
)
def test_each_symbolic_size_may_be_zero(text, device):
    """The inputs are zeros, so every output must be too."""
    func = parse_workload(text).func()
    kernel = cpu_kernel(func) if device == "llvm" else kernel_on(device, func)
    sizes = dict.fromkeys(ex.find([p.shape for p in func.params], tirx.Var))
    usual = {size: ex.i64(2**16 if size.name == "workspace_size" else 40) for size in sizes}
    usual |= {size: ex.i64(2) for size in sizes if size.name == "batch"}
    for empty in (size for size in sizes if size.name != "workspace_size"):
        values = usual | {empty: ex.i64(empty.name == "offset_count")}
        tensors = {
            p.name: zeros(
                [int(ex.simplify(ex.substitute(extent, values))) for extent in p.shape],
                dtype=getattr(torch, str(p.dtype)),
                device="cuda" if device == "cuda" else "cpu",
            )
            for p in func.params
        }
        outputs = [tensors[n].fill_(1) for n in ("out", "final_states") if n in tensors]
        kernel(*tensors.values())
        assert not any(out.any() for out in outputs), empty.name


@both_devices
@pytest.mark.parametrize("queries", [1, 40])
def test_attention_over_no_keys_gives_zeros(queries, device):
    q = torch.ones(2, queries, 2, 16, device=device).half()
    pages, table = q.new_zeros(0, 2, 2, 16, 16), q.new_zeros(2, 0).int()
    types = [(t.shape, "float16") for t in (q, q[:, :0])]
    mod = relax_module(lambda q, k: relax_ops.attention(q, k, k, lse=True), *types)
    for out, lse in (
        torch_ops.attention(q, q[:, :0], q[:, :0], lse=True),
        torch_ops.paged_attention(q, pages, table, q.new_zeros(2).int(), lse=True),
        relax_main(mod, device)(q, zeros((2, 0, 2, 16), dtype=q.dtype, device=device)),
    ):
        assert out.shape == q.shape and not out.any() and (lse == -torch.inf).all()


def test_the_workspace_for_no_keys():
    func = tir_kernels.attention(batch=1, q_len=4, kv_len=None, heads=2, dim=16)
    assert 0 < schedules.workspace_size(func, kv_len=0) <= schedules.workspace_size(func, kv_len=1)


PACKED = {
    "attention": "attention:batch=2,q_len=20,kv_len=20,heads=3,dim=16,lse=1",
    "ssd": "ssd:batch=2,seq=20,heads=2,dim=8,state=64",
    "chunk_scan": "chunk_scan:batch=2,seq=20,heads=2,dim=8,state=64,chunk=64",
}


@both_devices
@pytest.mark.parametrize("name", PACKED)
def test_rows_that_no_sequence_owns_are_zeros(name, device):
    trial = Trial(f"{PACKED[name]},packed=zeros", device)
    whole = trial.run()
    trial.set("q_offsets" if name == "attention" else "offsets", [3, 20, 31])
    tensors = {{"steps": "dt"}.get(n, n): t for n, t in trial.tensors.items() if n != "workspace"}
    options = {"lse": True} if name == "attention" else {}
    by_kernel = [torch.full_like(out, torch.nan) for out in whole]
    trial.kernel()(*trial.tensors.values(), *by_kernel)
    del whole  # the operator's outputs now get memory that is not zeros
    by_operator = getattr(torch_ops, name)(**tensors, **options)
    for outputs in (by_kernel, by_operator if options else [by_operator]):
        for out in outputs:
            assert not out[:3].any() and not out[31:].any()
            assert out[3:31].isfinite().all() and out[3:31].flatten(1).any(1).all()
