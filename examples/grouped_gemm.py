"""A mixture-of-experts layer in one launch, with the row counts known only to the GPU."""

import numpy as np
import tvm
from tvm.s_tir import dlight as dl

import tirsched
from tirsched import schedules, tir_kernels

COUNTS, N, K = [70, 0, 130, 9], 256, 512
mod = tvm.IRModule({"main": tir_kernels.grouped_gemm(groups=len(COUNTS), m=None, n=N, k=K)})

device, target = tvm.cpu(), tvm.target.Target("llvm")
if tvm.cuda().exist:
    tirsched.use_pip_cuda()
    device, target = tvm.cuda(), tvm.target.Target.from_device(tvm.cuda())
with target:  # for llvm the rules decline, and the plain kernel runs
    mod = dl.ApplyDefaultSchedule(*schedules.rules())(mod)
kernel = tvm.compile(mod, target)  # outside `with`, where a detected H100 gets wgmma

random = np.random.default_rng(0)
x = random.normal(0, 1, (sum(COUNTS), K)).astype("float16")
w = random.normal(0, K**-0.5, (len(COUNTS), N, K)).astype("float16")
out = tvm.runtime.empty((len(x), N), "float16", device)
kernel(*(tvm.runtime.tensor(array, device) for array in (x, w, np.array(COUNTS, "int32"))), out)

groups = np.split(x.astype("float64"), np.cumsum(COUNTS)[:-1])
exact = np.concatenate([rows @ weights.T for rows, weights in zip(groups, w, strict=True)])
np.testing.assert_allclose(out.numpy(), exact, rtol=2**-10, atol=1e-4)
print(f"{len(x)} rows in {len(COUNTS)} groups: right on {target.kind.name}")
