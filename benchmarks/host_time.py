"""Prints the host's time for one eager call of some operators, on tensors too small to matter."""

import inspect
import statistics
import time
from collections.abc import Callable

import torch

from tirsched import torch_ops
from tirsched._measure.subjects import subject_for
from tirsched._targets import present_gpu, require_gpu
from tirsched._workload import parse_workload

CALLS, ROUNDS = 200, 15  # fewer calls than fill the GPU's queue, which would make the host wait
HEADS = "heads=8,kv_heads=2,dim=128"
WORKLOADS = (
    "gemv:n=256,k=256",
    "gemv_q4:n=256,k=256",
    "gemm:m=2048,n=256,k=256",
    "gemm_fp8:m=128,n=256,k=256",
    "gemm_int4:m=128,n=256,k=256",
    f"attention:batch=1,q_len=128,kv_len=128,{HEADS}",
    f"paged_attention:batch=1,q_len=1,kv_len=1024,{HEADS}",
    "ssd:batch=1,seq=64,heads=2,dim=64,groups=1,state=128",
)


@torch.inference_mode()
def microseconds(call: Callable[..., object], *arguments: torch.Tensor, **options: object) -> float:
    samples = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call(*arguments, **options)
        samples.append((time.perf_counter() - start) * 1e6 / CALLS)
    return statistics.median(samples)


if __name__ == "__main__":
    require_gpu("timing")
    square = torch.ones(256, 256, dtype=torch.float16, device="cuda")
    print(f"{present_gpu()}\n{microseconds(torch.mm, square, square):5.1f} us  torch.mm")
    for workload in map(parse_workload, WORKLOADS):
        operator = getattr(torch_ops, workload.kernel)
        positional = inspect.getfullargspec(operator).args
        inputs = subject_for(workload).inputs()[: len(positional)]
        print(f"{microseconds(operator, *inputs):5.1f} us  {workload.kernel}", flush=True)
    x, A = inputs[0], inputs[2]
    block = {"D": A, "z": x, "dt_bias": A, "softplus": True}
    print(f"{microseconds(torch_ops.ssd, *inputs, **block):5.1f} us  ssd, with {', '.join(block)}")
