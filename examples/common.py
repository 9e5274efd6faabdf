"""What the examples on PyTorch tensors share."""

from collections.abc import Callable

import torch
import tvm
from tvm.s_tir import dlight as dl

import tirsched
from tirsched import schedules

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def build(func: tvm.tirx.PrimFunc) -> Callable[..., None]:
    """For the GPU that is present. Without one the rules decline, and the plain kernel runs."""
    tirsched.use_pip_cuda()
    target = (
        tvm.target.Target.from_device("cuda") if DEVICE == "cuda" else tvm.target.Target("llvm")
    )
    with target:
        mod = dl.ApplyDefaultSchedule(*schedules.rules())(tvm.IRModule({"main": func}))
    return tvm.compile(mod, target)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).half()


def exact_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    """In float64, on [..., length, heads, dim]. `bias` is -inf or False where a key is hidden."""
    q, k, v = (t.double().transpose(-3, -2) for t in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
    return out.transpose(-3, -2)
