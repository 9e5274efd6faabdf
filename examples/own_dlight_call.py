"""Our rules in your own Dlight call, on your own function: a linear layer with bias and SiLU."""

import numpy as np
import tvm
from tvm import te, topi
from tvm.s_tir import dlight as dl

import tirsched
from tirsched import schedules

N, K = 11008, 4096
x = te.placeholder((1, 1, K), "float16", "x")
w = te.placeholder((N, K), "float16", "w")
bias = te.placeholder((N,), "float16", "bias")
k = te.reduce_axis((0, K), "k")
y = topi.add(te.compute((1, 1, N), lambda b, i, j: te.sum(x[b, i, k] * w[j, k], k)), bias)
mod = tvm.IRModule({"main": te.create_prim_func([x, w, bias, topi.multiply(y, topi.sigmoid(y))])})

tirsched.use_pip_cuda()
gpu = tvm.cuda()
target = (
    tvm.target.Target.from_device(gpu) if gpu.exist else tvm.target.Target("nvidia/nvidia-h100")
)
with target:
    mod = dl.ApplyDefaultSchedule(*schedules.rules(), dl.gpu.Fallback())(mod)
print(*mod["main"].attrs["tirsched.chosen"])
kernel = tvm.compile(mod, target)

if gpu.exist:
    random = np.random.default_rng(0)
    inputs = [random.normal(0, 0.1, shape).astype("float16") for shape in ((1, 1, K), (N, K), (N,))]
    out = tvm.runtime.empty((1, 1, N), "float16", gpu)
    kernel(*(tvm.runtime.tensor(array, gpu) for array in inputs), out)
    linear = inputs[0].astype("float64") @ inputs[1].astype("float64").T + inputs[2]
    np.testing.assert_allclose(out.numpy(), linear / (1 + np.exp(-linear)), atol=5e-3)
    print(f"Right on {gpu.device_name}.")
else:
    print("Scheduled for an H100; there is no GPU here to run it.")
